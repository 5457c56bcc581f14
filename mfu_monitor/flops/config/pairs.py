"""Counts the query-key pairs that a config's causal and sliding-window masks keep, in one unpadded sequence."""

from __future__ import annotations

from mfu_monitor.flops.config.architectures import Architecture
from mfu_monitor.flops.config.fields import Fields
from mfu_monitor.flops.config.result import UncountableError
from mfu_monitor.flops.formulas.bands import band_pairs

_FULL, _SLIDING = "full_attention", "sliding_attention"


def layer_types(c: Fields) -> list[str] | None:
    kinds = c.items("layer_types", str, length=c.layers)
    if unknown := set(kinds or ()) - {_FULL, _SLIDING}:
        raise UncountableError(f"no formula for the layer type {min(unknown)!r} in the config's layer_types")
    return kinds


def kept_pairs(a: Architecture, c: Fields, length: int) -> int:
    """Sums the pairs of all layers."""
    causal = _is_causal(a, c)
    windowed = _windowed_layers(a, c)
    pairs = (c.layers - windowed) * band_pairs(length, length, None, 0 if causal else None, end_aligned=False)
    if windowed:
        if "local_attention" in a.defaults:
            reach = c.size("local_attention") // 2
        else:
            # A causal window includes the query's own position; a two-sided one is centred on it.
            reach = c.size("sliding_window") - 1 if causal else c.size("sliding_window") // 2
        pairs += windowed * band_pairs(length, length, reach, 0 if causal else reach, end_aligned=False)
    return pairs


def _is_causal(a: Architecture, c: Fields) -> bool:
    if a.encoder:
        return c.on(a.causal_switch)
    both_ways = c.on("use_bidirectional_attention")
    if c.get("is_causal") is False or (both_ways and not a.has_two_sided_mask):
        cause = "use_bidirectional_attention" if both_ways else "is_causal=false"
        raise UncountableError(f'with {cause} the mask depends on the attention kernel: use attention="full"')
    return not both_ways


def _windowed_layers(a: Architecture, c: Fields) -> int:
    given = layer_types(c)
    if given and "layer_types" in a.defaults:
        if _SLIDING in given and not c.on(a.window_switch):
            raise ValueError(f"the config's layer_types has sliding layers, but {a.window_switch} is off")
        return given.count(_SLIDING)
    windowed = sum(a.windowed(c, layer) for layer in range(c.layers)) if c.on(a.window_switch) else 0
    if given and given.count(_SLIDING) != windowed:
        raise UncountableError(
            f'{a.prefix} models do not follow the config\'s layer_types: use attention="full"'
        )
    return windowed
