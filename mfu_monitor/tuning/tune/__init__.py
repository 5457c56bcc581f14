"""`tune`: tries changes on a live training, and keeps those that prove faster.

function.py    the function, and its result
tuner.py       the loop: which change comes next, and whether it stays
changes/       each change: when it applies, how to make it, and its line
target.py      the models and optimizers that are changed
survey.py      what the step does and where its time goes, which orders the trials. surveying.py measures it
trial.py       whether one change fits into memory, and computes the same
calls.py       records the model's calls in one batch, and runs them again
agreement.py   whether a change leaves the loss and the gradients as they were
rig.py         switches between sets of changes and times them, with all ranks in step
showing.py     the progress bar
gain.py        whether a gain is clear of the noise
"""
