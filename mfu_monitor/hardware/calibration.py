"""A calibration is a measured MAMF, saved so that it is measured once for each device, dtype and version of torch."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
import math
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from mfu_monitor.hardware.devices import Identity, software
from mfu_monitor.safety.atomic import write_atomically
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe, warn

FORMAT = "mfu-monitor-calibration"
VERSION = 1
MAX_BYTES = 1 << 20
# The methods, as they are stored.
QUICK = "quick"  # before a run's first step
SEARCH = "search"  # by `find_mamf`

# The least share of the fastest run's rate that counts as undisturbed. A device that has nothing else to do
# averages over 90%, or 80% at its power cap. One that takes turns with another process averages about 50%.
UNDISTURBED = 0.7


@dataclass(frozen=True, kw_only=True)
class Calibration:
    device: str
    units: int | None
    dtype: str
    software: str
    method: str
    mamf_tflops: float
    burst_tflops: float
    shape: str  # M x N x K
    date: str
    forced: bool = False  # the user asked to save it, so it is used even if it looks disturbed
    saved: bool = dataclasses.field(default=False, compare=False)  # it was read from a file

    def __post_init__(self) -> None:
        for rate in (self.mamf_tflops, self.burst_tflops):
            if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < math.inf:
                raise ValueError(f"{rate!r} is not a rate in TFLOP/s")

    @property
    def disturbed(self) -> bool:
        return self.mamf_tflops < UNDISTURBED * self.burst_tflops

    @property
    def trusted(self) -> bool:
        return self.forced or not self.disturbed

    @property
    def source(self) -> str:
        how = "quick measurement" if self.method == QUICK else "calibration by `mfu-monitor mamf`"
        when = f"saved {self.date}" if self.saved else "not saved"
        mean = f"mean at {self.shape}"
        if self.disturbed:
            mean += f", only {self.mamf_tflops / self.burst_tflops:.0%} of the fastest run"
        return f"{how} on this device, {when} ({mean})"


def new(identity: Identity, dtype: str, **measured: Any) -> Calibration:
    """Labels figures that were measured just now."""
    measured |= {"software": software(), "date": datetime.date.today().isoformat()}
    return Calibration(device=identity.name, units=identity.units, dtype=dtype, **measured)


class NewerFormatError(ValueError):
    pass


def folder() -> Path:
    home = os.environ.get("MFU_MONITOR_HOME")
    root = Path(os.path.expanduser(home)) if home else platformdirs.user_data_path("mfu-monitor")
    return root / "calibrations"


def path_for(device: str, units: int | None, dtype: str, software: str) -> Path:
    key = f"{device} {units} {dtype} {software}"
    readable = re.sub(r"[^a-z0-9.]+", "-", key.lower()).strip("-")[:120]
    return folder() / f"{readable}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.json"


def read(path: Path) -> Calibration:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("it is larger than 1 MiB")
    data = json.loads(path.read_bytes())  # from bytes, json sees through a BOM and UTF-16
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("it is not a calibration")
    if data["version"] > VERSION:
        raise NewerFormatError(f"its format version, {data['version']}, needs a newer mfu-monitor")
    known = {field.name: data[field.name] for field in dataclasses.fields(Calibration) if field.name in data}
    known["saved"] = True
    return Calibration(**known)


def load(identity: Identity, dtype: str) -> Calibration | None:
    return _load(path_for(identity.name, identity.units, dtype, software()))


def _load(path: Path) -> Calibration | None:
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except ours(OSError, NewerFormatError) as error:
        warn(f"the calibration {path} is not used: {error}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        aside = path.with_suffix(f".{uuid.uuid4().hex[:8]}.damaged")
        try:
            path.rename(aside)
        except ours(OSError):  # read-only, or another rank was first
            aside = path
        warn(f"a damaged calibration is set aside as {aside} ({describe(error)})")
    return None


def save(calibration: Calibration) -> Path:
    """Many processes may save at once. A quick measurement never replaces a trusted figure."""
    path = path_for(calibration.device, calibration.units, calibration.dtype, calibration.software)
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = dataclasses.asdict(calibration)
    del fields["saved"]
    text = json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2)
    with FileLock(path.parent / ".lock", timeout=5):
        saved = _load(path)
        if saved is None and path.exists():
            raise OSError(f"{path} is in the way, and is left as it is")
        if calibration.method != QUICK or saved is None or not saved.trusted:
            write_atomically(path, f"{text}\n".encode())
    return path
