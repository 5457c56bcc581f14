"""Declares, once, each option that several commands take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

LARGEST = 2**31 - 1
MODELS = "tiny, 124M, 355M, 774M, 1558M, or a Hugging Face config."


def size(help: str) -> Any:
    return typer.Option(min=1, max=LARGEST, metavar="N", help=help)


Device = Annotated[str | None, typer.Option(help="cpu, cuda:1 and so on; the accelerator by default.")]
ForwardOnly = Annotated[bool, typer.Option("--forward-only", help="Run without gradients.")]
Compile = Annotated[bool, typer.Option("--compile", help="Compile the model, anew for each shape.")]
Precision = Annotated[
    str | None, typer.Option(help="fp32, tf32, bf16-mixed or bf16. By default bf16-mixed, or fp32 on a CPU.")
]
Layers = Annotated[int | None, size("A custom GPT's layers.")]
Width = Annotated[int | None, size("A custom GPT's width.")]
Heads = Annotated[int | None, size("A custom GPT's heads; width / 64 by default.")]

Price = Annotated[
    float | None, typer.Option(metavar="AMOUNT", help="What one device costs for an hour, in any currency.")
]

# These mirror the fields of `Options`, which has their defaults and checks their values.
Attention = Annotated[
    str, typer.Option(help="full counts every query-key pair; masked only those that the mask keeps.")
]
PeakTflops = Annotated[float | None, typer.Option(help="One device's peak for MFU, in TFLOP/s.")]
MamfTflops = Annotated[float | None, typer.Option(help="One device's peak for MAMFU, in TFLOP/s.")]
RunLog = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a run log, for `report`.")]


def expand_home(path: Path) -> Path:
    """Expands a `~` that the shell left, as in `--output=~/page.html`."""
    try:
        return path.expanduser()
    except RuntimeError:
        if Path(path.parts[0]).exists():  # a name that only starts with a tilde
            return path.absolute()
        raise ValueError(f"{path} is not a path: no home folder is known for {path.parts[0]}") from None


def device_to_time(device: str | None) -> tuple[Any, bool]:
    """Returns the device, and whether it is a CPU, which gets smaller defaults."""
    from mfu_monitor.hardware.devices import find_device

    target = find_device(device)
    if target.type == "meta":
        raise ValueError("the meta device computes nothing, so it cannot be timed")
    return target, target.type == "cpu"


def usual_precision(cpu: bool) -> str:
    return "fp32" if cpu else "bf16-mixed"


@contextmanager
def too_large(message: Callable[[Exception], str]) -> Iterator[None]:
    """Reports running out of memory as a mistake in the arguments."""
    from mfu_monitor.hardware.memory import is_out_of_memory

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(message(error)) from error
