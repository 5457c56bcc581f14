"""Is this MFU good? Sets a run beside the nearest published ones, or says why there are none."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from mfu_monitor.schema.published import Training, chip_of
from mfu_monitor.schema.records import CONVOLUTIONAL, DECODER, ENCODER, EXPERTS, RECURRENT, Workload
from mfu_monitor.text import percent

_FAMILIES = {
    CONVOLUTIONAL: "a model with convolutions",
    RECURRENT: "a recurrent model",
    EXPERTS: "a mixture of experts",
    ENCODER: "a model with an encoder",
}
_ALL_TRAINED = 0.95  # of the parameters: a fixed table of positions makes no fine-tune
_MUCH_LARGER = 2.5


@dataclass(frozen=True)
class Neighbour:
    run: str
    mfu: float  # under the attention convention of the user's run
    source: str


@dataclass(frozen=True)
class Standing:
    text: str
    nearest: tuple[Neighbour, ...] = ()
    remarks: tuple[str, ...] = ()

    @classmethod
    def without(cls, unlike: str) -> Standing:
        return cls(f"nothing comparable: we have no published run {unlike}")


def what_is_unlike(workload: Workload | None, device: str, dtypes: Set[str], *, is_text: bool) -> str:
    """Returns "" for a training like the published ones. An older log names no model, so it is taken for one."""
    workload = workload or Workload(family=DECODER, device_type="cuda" if chip_of(device) else "")
    if workload.trained_parameters < _ALL_TRAINED * workload.parameters:
        return "with frozen weights, as under LoRA"
    if workload.family in _FAMILIES:
        return f"of {_FAMILIES[workload.family]}"
    if workload.device_type != "cuda":
        return "on such a device"
    if workload.family != DECODER or not is_text:
        return "like this, which was not seen to be a causal language model"
    return "in more than 16 bits" if dtypes and not dtypes & {"bf16", "fp16", "fp8"} else ""


def beside_published(mfu: float, own: Training, *, is_bound: bool, names_model: bool) -> Standing:
    runs = own.nearest()
    if not runs:
        return Standing.without("of a model near this size")
    found = tuple(Neighbour(str(run), run.mfu(own.attention), run.source) for run in runs)
    lowest, highest = min(each.mfu for each in found), max(each.mfu for each in found)
    span = " to ".join(dict.fromkeys(map(percent, (lowest, highest))))
    place = "above" if mfu > highest else "below" if mfu < lowest else "within"
    if is_bound and place != "above":
        place = "only a lower bound, beside"
    remarks = []
    if not names_model:
        remarks.append("This log names no model. They compare only if it is a dense decoder, fully trained.")
    if any(run.gpu != chip_of(own.device) for run in runs):
        remarks.append("Mind the GPU: the same code can reach a very different MFU on another.")
    if any(own.times_as_large(run) > _MUCH_LARGER for run in runs):
        remarks.append("Mind the size: a smaller model reaches a lower MFU.")
    text = (
        f"{percent(mfu)} is {place} the {span} of the nearest runs, with attention counted as {own.attention}"
    )
    return Standing(text, found, tuple(remarks))
