"""Formulas for the kernel libraries that people fine-tune with. None of the libraries is imported."""

from mfu_monitor.flops.formulas.libraries import (
    fused_layers,  # noqa: F401  (they register their formulas)
    linear_attention,  # noqa: F401  (they register their formulas)
    quantised,  # noqa: F401  (they register their formulas)
    transformer_engine,  # noqa: F401  (they register their formulas)
)
