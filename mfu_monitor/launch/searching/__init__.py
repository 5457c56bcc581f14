"""Runs `tune` or the batch-size search on a script that was not edited.

The script trains as usual. After each optimizer step it pauses, and the search goes on until it asks for another
step. So a search sees a plain `run_step()`, whatever the trainer. A trial that ends the script is noted beforehand, and
the launcher starts the script again without it.

    supervisor.py   in the launcher: starts the script, and again if need be
    journal.py      how far the search has come, as a file
    takeover.py     in the script: finds its steps, and takes turns with it
    endless.py      keeps a trainer from ending, validating and saving
    jobs.py         runs the search that was asked for
    batch_size.py   the batch-size search, through the script's DataLoader
"""
