"""How much of your accelerator does your training use?"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mfu_monitor.schema.version import __version__

if TYPE_CHECKING:
    from mfu_monitor.flops.config.formula import config_flops
    from mfu_monitor.flops.formulas.registry import register_flops
    from mfu_monitor.flops.one_step import count_flops
    from mfu_monitor.hardware.benchmark import benchmark
    from mfu_monitor.hardware.mamf.find import find_mamf
    from mfu_monitor.hardware.peaks import device_peak
    from mfu_monitor.integrations.lightning import MFUCallback
    from mfu_monitor.integrations.lightning_search import BatchSizeSearch
    from mfu_monitor.launch.notebook import attach
    from mfu_monitor.monitor import Monitor
    from mfu_monitor.report.compare.comparison import compare
    from mfu_monitor.safety.warn_once import MonitorWarning
    from mfu_monitor.tuning.batch_size.search import find_batch_size
    from mfu_monitor.tuning.tune.function import tune

__all__ = [
    "BatchSizeSearch",
    "MFUCallback",
    "Monitor",
    "MonitorWarning",
    "__version__",
    "attach",
    "benchmark",
    "compare",
    "config_flops",
    "count_flops",
    "device_peak",
    "find_batch_size",
    "find_mamf",
    "register_flops",
    "tune",
]

# Imported on first use, so that `mfu-monitor --help` does not wait for torch.
_HOMES = {
    "BatchSizeSearch": "integrations.lightning_search",
    "MFUCallback": "integrations.lightning",
    "Monitor": "monitor",
    "MonitorWarning": "safety.warn_once",
    "attach": "launch.notebook",
    "benchmark": "hardware.benchmark",
    "compare": "report.compare.comparison",
    "config_flops": "flops.config.formula",
    "count_flops": "flops.one_step",
    "device_peak": "hardware.peaks",
    "find_batch_size": "tuning.batch_size.search",
    "find_mamf": "hardware.mamf.find",
    "register_flops": "flops.formulas.registry",
    "tune": "tuning.tune.function",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
