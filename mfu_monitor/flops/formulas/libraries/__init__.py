"""Formulas for the kernel libraries that people fine-tune with. None of the libraries is imported."""

from . import fused_layers, linear_attention, quantised, transformer_engine  # noqa: F401  (they register)
