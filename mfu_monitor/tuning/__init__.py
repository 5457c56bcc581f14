"""Searches that measure the hardware."""
