"""Reads a file that torch.profiler wrote, of any version, into events as today's profiler names them.

The file may be anything, so its size is bounded and its events are checked. Nothing here imports torch, which makes a
mistake quick to report.
"""

from __future__ import annotations

import functools
import gzip
import json
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from mfu_monitor.text import printable

MAX_BYTES = 512 * 2**20  # unpacked; reading takes about ten times this in memory
_MAX_PACKING = 200  # a trace packs to about a twentieth
_SMALL_BYTES = 16 * 2**20  # no config is larger, and anything this small may be packed as well as it likes
_GZIP = b"\x1f\x8b"
_OLD_CATEGORIES = {"Operator": "cpu_op", "Runtime": "cuda_runtime", "Kernel": "kernel"}
_OLD_CATEGORIES |= {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}
_OLD_ARGUMENTS = {"external id": "External id", "Input dims": "Input Dims"}
_RANGES = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")  # which were once listed as operators

_Microseconds = Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)]


class _Event(msgspec.Struct, gc=False):
    name: str
    ts: _Microseconds
    dur: _Microseconds = 0.0
    cat: str = ""
    tid: int | str = 0
    args: dict[str, Any] | None = None


class TraceFile(NamedTuple):
    events: list[dict[str, Any]]  # those that have a duration
    device_name: str | None


def is_trace(path: Path) -> bool:
    """Tells a file that is meant as a trace, be it a broken one, from a model's name or its config."""
    is_named_so = path.suffix.lower() in (".json", ".gz")
    if path.is_dir():
        return not (path / "config.json").exists() and bool(_traces_in(path))
    if not path.is_file():
        return is_named_so and not path.exists()
    with path.open("rb") as file:
        data = file.read(_SMALL_BYTES)
    if b'"traceEvents"' in data:
        return True
    return is_named_so and not _is_config(data)


def _is_config(data: bytes) -> bool:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return b'"model_type"' in data  # a broken config is for the reader of configs to report
    return isinstance(document, dict) and "model_type" in document


def _traces_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*trace*.json"), *folder.glob("*.json.gz")])


def read_trace(path: Path) -> TraceFile:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give one trace, such as {_traces_in(path)[0]}")
    try:
        document = json.loads(_unpacked(path), strict=False)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text at byte {error.start:,}. If it is a trace, `iconv -c -f utf-8 -t utf-8` "
            "removes stray bytes from its JSON"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not JSON as a trace or a config is ({error})") from None
    if isinstance(document, list):  # Chrome's format allows the events alone
        document = {"traceEvents": document}
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ValueError(
            f'{path} is neither a trace of torch.profiler nor a config: it has no "traceEvents" and no "model_type"'
        )
    spans = [event for event in document["traceEvents"] if isinstance(event, dict) and event.get("ph") == "X"]
    try:
        events = msgspec.convert(spans, list[_Event], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} has an event that torch.profiler would not write ({error})") from None
    # A name is shown in the terminal, where it must not move the cursor or begin a line.
    as_text = functools.cache(printable)
    current = [_as_current(event, as_text(event.name)) for event in events if event.dur >= 0]
    match document.get("deviceProperties"):
        case [{"name": str(name)}, *_]:
            return TraceFile(current, printable(name))
    return TraceFile(current, None)


def _unpacked(path: Path) -> bytes:
    size = path.stat().st_size
    too_large = f"{path} holds over {MAX_BYTES // 2**20} MiB, which is too much to read: profile fewer steps"
    if size > MAX_BYTES:
        raise ValueError(too_large)
    data = path.read_bytes()
    if data.startswith(_GZIP):
        limit = min(MAX_BYTES, max(_SMALL_BYTES, _MAX_PACKING * size))
        with gzip.open(path) as file:
            data = file.read(limit + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(too_large)
        if len(data) > limit:
            raise ValueError(f"{path} unpacks to over {_MAX_PACKING} times its size, which no trace does")
    if not data or data.isspace():
        raise ValueError(f"{path} is empty")
    return data


def _as_current(event: _Event, name: str) -> dict[str, Any]:
    category = _OLD_CATEGORIES.get(event.cat, event.cat)
    if category == "cpu_op" and name.startswith(_RANGES):
        category = "user_annotation"
    args = event.args or {}
    for old, new in _OLD_ARGUMENTS.items():
        if old in args:
            args[new] = args.pop(old)
    return {"cat": category, "name": name, "ts": event.ts, "dur": event.dur, "tid": event.tid, "args": args}
