"""The changes that `tune` tries. To add one, see change.py, and give it a name in schema/recipe.py."""

from mfu_monitor.tuning.tune.changes import (  # noqa: F401 (each registers its own)
    checkpointing,
    compiling,
    convolutions,
    kernels,
    loading,
    optimizer,
    precision,
)
