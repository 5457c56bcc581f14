"""Thin adapters between trainers and the meter."""
