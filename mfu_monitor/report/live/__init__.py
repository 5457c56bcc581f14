"""The live view of `mfu-monitor watch`.

A `Follower` reads what is new in a run log and gives a `Status`, which frame.py draws and prometheus.py serves.
"""
