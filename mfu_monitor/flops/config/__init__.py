"""Parameters and training FLOPs from a model's config. Imports neither torch nor transformers."""

from mfu_monitor.flops.config.formula import ConfigFlops, config_flops

__all__ = ["ConfigFlops", "config_flops"]
