"""Measures MAMF, the fastest matmul rate that a device can keep up."""
