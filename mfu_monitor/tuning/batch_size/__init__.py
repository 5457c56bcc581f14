"""The search for the batch size with the highest throughput.

search.py holds the loop: plan.py chooses the next size, trials.py measures it, and preserve.py undoes the training.
"""
