"""Sees which operators a real step runs, without changing it.

Start at step.py. It puts a `Watcher` around the batch, which applies a formula to each heavy operator and adds the
result to a `Tally`. The listeners in hidden/ notice work that passes no dispatch mode, and replay.py counts compiled
calls after the step.
"""
