"""Names of the arithmetic that a peak is quoted for. TF32 is one of them, though it is no torch dtype."""

from __future__ import annotations

PRECISIONS = ("bf16", "fp16", "tf32", "fp32", "fp64", "fp8", "fp4", "int8")

_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float64": "fp64",
    "double": "fp64",
}


def precision_name(dtype: object) -> str:
    """The name of a torch dtype, or of a string such as "bfloat16", "BF16" or "tf32"."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    if text.startswith(("float8", "float4")):
        return f"fp{text[5]}"
    name = _ALIASES.get(text, text)
    if name not in PRECISIONS:
        raise ValueError(f"unknown dtype {dtype!r}: use one of {', '.join(PRECISIONS)}")
    return name
