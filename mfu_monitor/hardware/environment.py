"""The software and the host that a result was measured with. It has nothing of the process's environment variables."""

from __future__ import annotations

import platform
import sys

import torch

from mfu_monitor.hardware.cpu import processor
from mfu_monitor.hardware.nvml import driver_version
from mfu_monitor.schema.version import __version__

# Those that a run has imported are named, since a change in any of them can change its speed.
_PACKAGES = (
    *(
        "lightning",
        "pytorch_lightning",
        "transformers",
        "accelerate",
        "deepspeed",
        "trl",
        "peft",
        "diffusers",
        "timm",
    ),
    *("triton", "flash_attn", "xformers", "transformer_engine", "torchao", "bitsandbytes", "fla"),
)


def environment() -> dict[str, str]:
    versions = {
        "mfu_monitor": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": processor().name,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "driver": driver_version() if torch.version.cuda and torch.cuda.is_initialized() else None,
        "hip": torch.version.hip,
    }
    for package in _PACKAGES:
        versions[package] = getattr(sys.modules.get(package), "__version__", None)
    return {name: str(version) for name, version in versions.items() if version}
