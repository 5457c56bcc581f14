"""The software that a result was measured with."""

from __future__ import annotations

import platform
import sys

import torch

from mfu_monitor.schema.version import __version__


def environment() -> dict[str, str]:
    versions = {
        "mfu_monitor": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }
    for package in ("lightning", "pytorch_lightning", "transformers"):
        versions[package] = getattr(sys.modules.get(package), "__version__", None)
    return {name: version for name, version in versions.items() if version}
