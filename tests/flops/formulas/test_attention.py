import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from mfu_monitor import MonitorWarning, count_flops
from mfu_monitor.flops.formulas.bands import band_pairs
from mfu_monitor.flops.formulas.masks import share_allowed
from models import zoo
from tests.support.helpers import flops_of, monitored

CPU_BACKENDS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
GPU_BACKENDS = [*CPU_BACKENDS, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
BACKENDS = [("cpu", b) for b in CPU_BACKENDS] + [
    pytest.param("cuda", b, marks=pytest.mark.gpu) for b in GPU_BACKENDS
]
T = 128
position = torch.arange(T)
document = position // 32
CAUSAL = position[:, None] >= position
MASKS = {
    "window": (CAUSAL & (position[:, None] - position < 16), 16 * 17 // 2 + (T - 16) * 16),
    "documents": (CAUSAL & (document[:, None] == document), 4 * 32 * 33 // 2),
}


def heads(count=4, length=T, size=32, device="cpu", grad=True):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return torch.randn(2, count, length, size, device=device, dtype=dtype, requires_grad=grad)


def pairs_flops(pairs, count=4, size=32):
    """Forward and backward: six matmuls."""
    return 2 * count * pairs * 6 * 2 * size


@pytest.mark.parametrize(("device", "backend"), [*BACKENDS, ("meta", SDPBackend.MATH)])
@pytest.mark.parametrize("causal", [False, True])
def test_every_back_end(device, backend, causal):
    with sdpa_kernel(backend):
        count = flops_of(lambda: sdpa(*(heads(device=device) for _ in "qkv"), is_causal=causal))
    assert (count.forward, count.backward) == (16_777_216, 2 * 16_777_216)
    if device != "meta":
        assert count.by_attention["masked"] == pairs_flops(T * (T + 1) // 2 if causal else T * T)


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("mask", MASKS)
def test_masks_count_only_their_kept_pairs(device, backend, mask):
    if (device, backend) == ("cuda", SDPBackend.FLASH_ATTENTION):
        pytest.skip("this kernel takes no mask")
    allowed, pairs = MASKS[mask]
    with sdpa_kernel(backend):
        count = flops_of(
            lambda: sdpa(*(heads(device=device) for _ in "qkv"), allowed.to(device)), attention="masked"
        )
    assert count.total == pairs_flops(pairs) and count.by_attention["full"] == pairs_flops(T * T)


@pytest.mark.parametrize("style", ["fill", "add", "where"])
def test_explicit_attention_finds_its_mask(style):
    allowed, pairs = MASKS["documents"]

    def attend():
        scores = heads() @ heads().mT * 0.2
        masked = {
            "fill": lambda: scores.masked_fill(~allowed, -torch.inf),
            "add": lambda: scores + torch.zeros(T, T).masked_fill(~allowed, -1e9),
            "where": lambda: torch.where(allowed, scores, -1e9),
        }[style]()
        return masked.softmax(-1) @ heads()

    assert flops_of(attend, attention="masked").total == pairs_flops(pairs)


def test_a_sink_column_does_not_hide_the_mask():
    allowed, pairs = MASKS["documents"]

    def attend():
        scores = (heads() @ heads().mT).masked_fill(~allowed, -torch.inf)
        return torch.nn.functional.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ heads()

    assert flops_of(attend, attention="masked").total == pairs_flops(pairs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_grouped_queries_and_unequal_sizes(device):
    grouped = flops_of(lambda: sdpa(*(heads(n, device=device) for n in (8, 2, 2)), enable_gqa=True))
    assert grouped.total == pairs_flops(T * T, count=8)
    unequal = flops_of(lambda: sdpa(*(heads(4, n, size, device) for n, size in ((16, 64), (T, 64), (T, 32)))))
    assert unequal.total == pairs_flops(16 * T, size=(64 + 32) // 2)


@given(st.tuples(st.booleans(), st.booleans(), st.booleans()))
def test_backward_has_only_the_gradients_that_are_needed(wanted):
    def attend():
        return sdpa(*(heads(length=8, grad=grad) for grad in wanted))

    with zoo.reference_counter() as reference:
        if (out := attend()).requires_grad:
            out.sum().backward()
    assert flops_of(attend).total == reference.get_total_flops()


reach = st.none() | st.integers(0, 12)


@given(st.integers(0, 9), st.integers(0, 9), reach, reach, st.booleans())
def test_band_pairs(queries, keys, left, right, end_aligned):
    distances = [q + (keys - queries) * end_aligned - k for q in range(queries) for k in range(keys)]
    kept = sum((left is None or d <= left) and (right is None or -d <= right) for d in distances)
    assert band_pairs(queries, keys, left, right, end_aligned=end_aligned) == kept


@pytest.mark.parametrize(
    ("name", "plain"),
    [("llama_gqa", False), ("llama_gqa", True), ("bert", False), ("gemma2_sliding_window", False)],
)
def test_padding_is_work_under_both_conventions(name, plain):
    model, batch = zoo.build(name, plain)
    padded = batch | {"attention_mask": (position < torch.tensor([[T], [40]])).long()}
    masked_out = {"llama_gqa": T * (T - 1), "bert": 0, "gemma2_sliding_window": 2 * T * (T - 1) + 96 * 97}[
        name
    ]
    count = count_flops(model, padded).by_attention
    assert count["full"] - count["masked"] == pairs_flops(masked_out, size=16)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 9), st.integers(1, 60), st.booleans()
)
def test_a_mask_read_in_pieces_gives_the_pattern_of_the_longest_row(lengths, window, piece, causal_flag):
    near = position[:9, None] - position[:9] < window
    mask = near & (position[:9] < torch.tensor(lengths)[:, None, None, None])
    mask = mask if causal_flag else torch.where(mask & CAUSAL[:9, :9], 0.0, -torch.inf)
    longest = max(lengths)
    with mock.patch("mfu_monitor.flops.formulas.masks._CHUNK", piece):
        share = share_allowed(mask, (9, 9, 0) if causal_flag else None)
    assert share == sum(min(query + 1, window) for query in range(longest)) / longest**2


def test_a_sliding_window_model_under_both_conventions():
    count = count_flops(*zoo.build("gemma2_sliding_window")).by_attention
    kept = T * (T + 1) // 2 + (32 * 33 // 2 + (T - 32) * 32)  # a global layer and a local one
    assert count["full"] - count["masked"] == pairs_flops(2 * T * T - kept)


@pytest.mark.parametrize("attention", ["full", "masked"])
def test_the_summary_gives_both_conventions(attention, clock):
    q = torch.randn(1, 1, 1024, 64)

    def step(_):
        sdpa(q, q, q, is_causal=True)
        clock.advance(1)

    rows, summary = monitored(nn.Module(), [q] * 3, step, attention=attention, peak_tflops=1e-3)
    flops = {"full": 268_435_456, "masked": 4 * 64 * 1024 * 1025 // 2}
    assert rows.values("perf/step_flops") == [flops[attention]] * 3
    assert summary.mfu_by_attention == pytest.approx({name: value / 1e9 for name, value in flops.items()})
    assert f"attention    {attention}; counted as" in str(summary)
    both_round_to_zero = dataclasses.replace(summary, mfu_by_attention={"full": 2e-9, "masked": 1e-9})
    assert "same as" not in str(both_round_to_zero)


def test_mfu_above_100_percent_points_to_the_convention(clock):
    q = heads(grad=False)
    with pytest.warns(MonitorWarning, match='above 100%.*attention="masked"'):
        monitored(nn.Module(), [q], lambda _: (sdpa(q, q, q, is_causal=True), clock.advance(1e-9)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flex_attention(device):
    ids, grad = document.to(device), device == "cuda"  # the CPU has no backward for it
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), None, None, T, T, device)
    count = flops_of(
        lambda: flex_attention(*(heads(device=device, grad=grad) for _ in "qkv"), block_mask=mask)
    )
    expected = {"full": pairs_flops(T * T), "masked": pairs_flops(MASKS["documents"][1])}
    assert count.by_attention == {name: flops // (1 if grad else 3) for name, flops in expected.items()}


# The schemas of the flash-attn package's operators, as far as the formulas read them.
_WINDOW = "bool causal, SymInt window_size_left, SymInt window_size_right"
_flash_attn = torch.library.Library("flash_attn", "FRAGMENT")
if not hasattr(torch.ops.flash_attn, "_flash_attn_forward"):
    for schema in (
        f"_flash_attn_forward(Tensor q, Tensor k, Tensor v, {_WINDOW})",
        "_flash_attn_varlen_backward(Tensor dout, Tensor q, Tensor k, Tensor v, "
        f"Tensor cu_seqlens_q, Tensor cu_seqlens_k, {_WINDOW})",
    ):
        _flash_attn.define(f"{schema} -> Tensor")
        _flash_attn.impl(schema.partition("(")[0], lambda first, *_: first.clone(), "CPU")


def test_the_operators_of_the_flash_attn_package():
    q, kv = torch.randn(2, T, 4, 32), torch.randn(2, T, 2, 32)
    forward = flops_of(lambda: torch.ops.flash_attn._flash_attn_forward(q, kv, kv, True, 15, -1))
    assert forward.by_attention == {
        "full": pairs_flops(T * T) // 3,
        "masked": pairs_flops(MASKS["window"][1]) // 3,
    }
    starts = torch.tensor([0, 100, 128])
    arguments = q[0], q[0], kv[0], kv[0], starts, starts, True, -1, -1
    backward = flops_of(lambda: torch.ops.flash_attn._flash_attn_varlen_backward(*arguments))
    per_pair = 4 * 4 * 2 * 32
    assert backward.by_attention == {"full": per_pair * (100**2 + 28**2), "masked": per_pair * (5050 + 406)}


@pytest.mark.gpu
def test_variable_length_kernels():
    from torch.nn.attention.varlen import varlen_attn

    def packed():
        return torch.randn(T, 4, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    starts = torch.tensor([0, 100, 128], device="cuda", dtype=torch.int32)
    per_pair = 4 * 6 * 2 * 32
    count = flops_of(
        lambda: varlen_attn(packed(), packed(), packed(), starts, starts, 100, 100, window_size=(-1, 0))
    )
    assert count.by_attention == {"full": per_pair * (100**2 + 28**2), "masked": per_pair * (5050 + 406)}

    def jagged():
        return torch.nested.nested_tensor_from_jagged(packed(), starts.long(), max_seqlen=100, min_seqlen=28)

    q = jagged().transpose(1, 2)
    nested = flops_of(lambda: sdpa(q, q, q).values())
    assert nested.total == per_pair * (100**2 + 28**2)
