"""`compare`: did a run get slower, how sure is that, and why? comparison.py puts the other modules together."""
