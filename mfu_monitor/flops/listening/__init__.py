"""Follows every batch cheaply, by hearing only its heavy operators. See `listener.Listener`.

Watching (flops/watching) sees all that a batch does, and makes it twice as slow. Listening costs a few microseconds
for each product, and tells how a batch differs from the ones that were watched.
"""
