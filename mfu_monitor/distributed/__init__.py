"""Measures a job of several ranks. Each rank measures its own steps, and rank 0 adds them up.

Start at `job`, which is what the meter talks to. `layout` finds how the ranks divide the work, and `rank_state` gives
each its share. `rendezvous` pairs the ranks' monitors. `exchange` then sends each step to rank 0, by `mailbox` and
`stores`, where `reduce` adds them up. `stragglers` finds the slowest rank, and `failures` copes with caught errors.
"""
