"""Measures a script that was not edited.

    `mfu-monitor run`      command.py starts the command, and outcome.py reports on it afterwards
    each Python below it   site/sitecustomize.py -> startup.py, which only waits
    one that trains        attachment.py, which gives a trainer our callback, or has loop/ follow any other loop
    --apply                applying.py makes a recipe's changes there
    `tune`, `batch-size`   searching/ takes the attachment's place

The two sides share nothing but a `Plan`. In a notebook, notebook.py plays both.
"""
