"""A sweep measures one case for each combination of its settings. A case that fails still gives a row, saying why."""

from __future__ import annotations

import gc
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from mfu_monitor.hardware.devices import release_cached_memory, selected
from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.safety.warn_once import describe

Row = dict[str, Any]


class Case(NamedTuple):
    settings: Row
    # It adds figures as it gets them, so that a late failure keeps the early ones.
    measure: Callable[[Row], None]


class Unsupported(Exception):
    """This device, or this build of torch, does not run the case."""


class Mismatch(Exception):
    """The output is wrong, so its speed means nothing."""


def grid(**axes: Iterable[Any]) -> list[Row]:
    """Returns the settings of each combination. The last axis changes fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def run_case(case: Case, device: torch.device) -> Row:
    row = case.settings | {"status": "ok"}
    try:
        with selected(device):
            case.measure(row)
    except (Unsupported, Mismatch) as error:
        row["status"] = "mismatch" if isinstance(error, Mismatch) else "unsupported"
        add_note(row, str(error))
    except Exception as error:  # one case must not cost the sweep its other rows
        row["status"] = "OOM" if is_out_of_memory(error) else "failed"
        # The allocator's message goes on for a paragraph.
        add_note(row, ". ".join(describe(error).split(". ")[:2]).removeprefix("MemoryError: "))
    # Only now is the exception gone, and with it the frames that held the case's tensors.
    if device.type != "cpu":
        gc.collect()
        release_cached_memory(device)
    return row


def add_note(row: Row, *notes: str) -> None:
    if notes:
        row["note"] = "; ".join(filter(None, [row.get("note"), *notes]))


def require_precision(device: torch.device, precision: str) -> None:
    if precision == "tf32" and device.type != "cuda":
        raise Unsupported("tf32 needs a CUDA device")


def _is_device_error(error: RuntimeError) -> bool:
    if hasattr(torch, "AcceleratorError"):
        return isinstance(error, torch.AcceleratorError)
    return str(error).startswith(("CUDA error", "HIP error"))


@contextmanager
def refusals() -> Iterator[None]:
    """Turns a kernel's refusal of its first call into `Unsupported`, with the reasons that torch warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error) or _is_device_error(error):
                raise
            said = [" ".join(str(w.message).partition("(Triggered internally")[0].split()) for w in caught]
            # SDPA also warns about each back end that we turned off ourselves.
            reasons = [text for text in said if "not used because" not in text and "disabled" not in text]
            absent = "No viable backend" in str(error) or "No available kernel" in str(error)
            otherwise = "this back end has no kernel for this device and input" if absent else describe(error)
            raise Unsupported("; ".join(dict.fromkeys(reasons)) or otherwise) from None
