"""Finds the steps of a training loop that announces nothing.

    fetch   teacher(x)   model(x)   backward   fetch   model(x)   backward   optimizer.step()
            |------------ batch ----------|            |------------- batch ---------------|
            |----------------------------------- step -------------------------------------|

A batch begins with the outermost call of a module or of compiled code, and is training once a backward pass follows.

    follower.py   opens a meter when there is something to train
    trained.py    which models and optimizers that is
    events.py     hears the backward passes, fetches and saves, and turns.py the optimizers
    training.py   tells the meter where batches begin and end
    passes.py     tells evaluation from a teacher's pass, since both run without gradients
    steps.py      joins batches into steps
"""
