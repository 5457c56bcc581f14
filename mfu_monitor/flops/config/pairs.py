"""The query-key pairs that each layer's mask keeps."""

from __future__ import annotations

from mfu_monitor.flops.config.architectures import Architecture
from mfu_monitor.flops.config.fields import Fields

_FULL, _SLIDING = "full_attention", "sliding_attention"


def layer_types(c: Fields) -> list[str] | None:
    kinds = c.items("layer_types", str, length=c.layers)
    if unknown := set(kinds or ()) - {_FULL, _SLIDING}:
        raise ValueError(f"no formula for the layer type {min(unknown)!r} in the config's layer_types")
    return kinds


def kept_pairs(a: Architecture, c: Fields, length: int) -> int:
    """Over all layers, for one sequence."""
    causal = _is_causal(a, c)
    windowed = _windowed_layers(a, c)
    pairs = (c.layers - windowed) * _band(length, length, causal)
    if windowed:
        if "local_attention" in a.defaults:
            reach = c.size("local_attention") // 2
        else:
            # A causal window includes the query's own position; a two-sided one is centred on it.
            reach = c.size("sliding_window") - 1 if causal else c.size("sliding_window") // 2
        pairs += windowed * _band(length, reach, causal)
    return pairs


def _band(length: int, reach: int, causal: bool) -> int:
    """Pairs at most `reach` apart: the diagonal, and a trapezoid on one side of it or on both."""
    reach = min(reach, length - 1)
    side = reach * length - reach * (reach + 1) // 2
    return length + side * (1 if causal else 2)


def _is_causal(a: Architecture, c: Fields) -> bool:
    if a.encoder:
        return c.on("is_decoder") and a.prefix not in ("DistilBert", "ModernBert")
    both_ways = c.on("use_bidirectional_attention")
    if c.get("is_causal") is False or (both_ways and a.prefix != "Gemma3"):
        cause = "use_bidirectional_attention" if both_ways else "is_causal=false"
        raise ValueError(f'with {cause} the mask depends on the attention kernel: use attention="full"')
    return not both_ways


def _windowed_layers(a: Architecture, c: Fields) -> int:
    given = layer_types(c)
    if given and "layer_types" in a.defaults:
        if _SLIDING in given and not c.on(a.window_switch):
            raise ValueError(f"the config's layer_types has sliding layers, but {a.window_switch} is off")
        return given.count(_SLIDING)
    windowed = sum(a.windowed(c, layer) for layer in range(c.layers)) if c.on(a.window_switch) else 0
    if given and given.count(_SLIDING) != windowed:
        raise ValueError(f'{a.prefix} models do not follow the config\'s layer_types: use attention="full"')
    return windowed
