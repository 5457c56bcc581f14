"""Searches that try settings on a real training step, and put everything back afterwards."""
