"""The passes that are not heard are read off the line between those that are."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor.flops.listening.decoding import Decoding
from mfu_monitor.flops.listening.sums import Site, Sums
from mfu_monitor.schema.records import FORWARD

SITE = Site("aten::mm", FORWARD, "fp32")


def add_up(passes):
    """Takes each pass's rows and FLOPs. Returns the decoding, its total and how many passes it heard."""
    decoding, total, heard = Decoding(Sums()), Sums(), 0
    for rows, flops in passes:
        shape, sums = torch.Size((rows, 1)), None
        if decoding.is_due(shape):
            sums = Sums()
            sums.flops[SITE] += flops
            heard += 1
        decoding.add_pass(shape, sums)
    decoding.add_to(total, vector_bytes=0)
    return decoding, total.total(), heard


@given(
    weights=st.integers(1, 10**5),
    per_key=st.integers(0, 1000),
    window=st.none() | st.integers(1, 100),
    lengths=st.lists(st.integers(1, 200), min_size=1, max_size=3),
)
def test_a_line_is_exact_and_a_full_window_costs_under_one_percent(weights, per_key, window, lengths):
    passes = []
    for place in range(max(lengths)):
        rows = sum(length > place for length in lengths)
        passes.append((rows, rows * (weights + per_key * min(place, window or place))))
    decoding, total, _ = add_up(passes)
    assert total == pytest.approx(sum(flops for _, flops in passes), rel=0.01 if window else 1e-9)
    assert window or not decoding.is_estimated


def test_few_passes_of_a_large_model_are_heard():
    _, _, heard = add_up((8, 10**9 + 10**5 * place) for place in range(320))
    assert heard <= 8
