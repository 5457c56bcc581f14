"""What is asked of a config, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass

FORMULA, META = "closed formula", "meta device"


class NoFormulaError(ValueError):
    """The config may be sound, but its model must be built to be counted."""


class UncountableError(ValueError):
    """Neither way can count this config."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `config_flops`, checked."""

    seq_len: int | None = None
    attention: str = "full"
    model_class: str | None = None
    decoder_seq_len: int | None = None
    image_size: int | None = None
    lora_rank: int | None = None
    lora_targets: str | tuple[str, ...] | None = None

    def tokens(self) -> int:
        if self.seq_len is None:
            raise ValueError("this model reads a sequence: give its length as --seq-len (seq_len in Python)")
        return self.seq_len


@dataclass(frozen=True, kw_only=True)
class ConfigFlops:
    """FLOPs are for forward and backward, at 2 per multiply-add."""

    model_type: str
    model_class: str
    parameters: int
    active_parameters: int
    flops_per_token: float | None  # None for a model that reads no tokens
    by_part: dict[str, float]  # for one `unit`
    method: str
    unit: str  # "token", or for a model without tokens "image" or "sample"
    flops_per_sample: float
    trainable_parameters: int
    seq_len: int | None
    decoder_seq_len: int | None = None
    image_size: int | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what was assumed, and how far the count can be trusted


def counted_as(given: object, model_type: str, model_class: str) -> tuple[str, ...]:
    """The note for a class that was taken from another model_type than the config's."""
    if not given or str(given).strip().lower() == model_type.lower():
        return ()
    return (f"model_type {given!r} is counted as {model_type}, whose class {model_class} is named",)
