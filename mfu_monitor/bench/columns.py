"""The fields of each sweep's rows, in order, and how the table shows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mfu_monitor.text import duration, number, percent


class Column(NamedTuple):
    key: str
    header: str = ""  # without one, it is only in the CSV and the JSON
    show: Callable[[Any], str] = str


def _memory(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{number(size / 2**20)} MiB"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x"


def _times(**headers: str) -> list[Column]:
    return [Column(f"{name}_s", header, duration) for name, header in headers.items()]


_SPREAD = _times(mean="mean", median="median", min="min", max="max", std="std")
_RELATIVE = Column("relative", "relative", _ratio)
_TFLOPS = Column("tflops", "TFLOP/s", number)
_MEMORY = Column("peak_memory_bytes", "memory", _memory)
_OUTCOME = [Column("runs"), Column("status", "status"), Column("note", "note")]

MODEL = [
    Column("model", "model"),
    Column("precision", "precision"),
    Column("mode", "mode"),
    Column("batch_size", "batch"),
    Column("seq_len", "seq"),
    *map(Column, ("forward_only", "parameters")),
    *_times(forward="forward", backward="backward", optimizer="optimizer", step="step", step_std=""),
    Column("tokens_per_s", "tokens/s", number),
    Column("mfu", "MFU", percent),
    Column("mamfu", "MAMFU", percent),
    _MEMORY,
    *map(Column, ("tflops", "step_flops", "attention", "peak_tflops", "peak_source")),
    *map(Column, ("mamf_tflops", "mamf_source", "snapshot")),
    *_OUTCOME,
]
ATTENTION = [
    Column("implementation", "implementation"),
    Column("dtype", "dtype"),
    Column("causal", "causal", lambda causal: "yes" if causal else "no"),
    Column("batch_size", "batch"),
    Column("heads", "heads"),
    Column("d_head", "d_head"),
    Column("seq_len", "seq"),
    *_SPREAD,
    _RELATIVE,
    _TFLOPS,
    Column("backward_s", "backward", duration),
    Column("forward_memory_bytes", "forward memory", _memory),
    _MEMORY,
    *map(Column, ("flops", "attention", "error")),
    *_OUTCOME,
]
MATMUL = [
    Column("dtype", "dtype"),
    Column("routing", "routing"),
    *(Column(side, side.upper()) for side in "mnk"),
    Column("experts", "experts"),
    Column("imbalance", "imbalance", _ratio),
    *_SPREAD,
    _RELATIVE,
    _TFLOPS,
    Column("peak_fraction", "of peak", percent),
    *map(Column, ("flops", "peak_tflops")),
    *_OUTCOME,
]
