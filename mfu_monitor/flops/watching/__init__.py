"""Sees which operators a real step runs, without changing it."""
