"""Clocks for live steps and for benchmarks."""
