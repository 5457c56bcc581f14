"""The formulas for kernel libraries, on stand-ins with the libraries' names and signatures.

test_gpu_kernels.py runs the real ones where they are installed.
"""

import inspect
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mfu_monitor import count_flops
from mfu_monitor.flops.formulas.bands import chunked_pairs
from tests.support.helpers import flops_of

B, T, H, K, V = 2, 12, 3, 8, 4  # batch, length, heads, and the sizes of a key and a value
M = B * T


def r(*shape, trains=True, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=trains)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def with_signature(function, parameters):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in parameters.split()])
    return function


def count_of(dotted, parameters, **given):
    """Of an autograd function whose kernel is out of sight. Arguments that are not given are None."""
    module, _, name = dotted.rpartition(".")
    arguments = [given.get(parameter) for parameter in parameters.split()]
    members = {
        "forward": staticmethod(with_signature(lambda *_: torch.empty(2, 2), f"ctx {parameters}")),
        "backward": staticmethod(lambda *_: (None,) * len(arguments)),
        "__module__": module,
    }
    count = flops_of(lambda: type(name, (torch.autograd.Function,), members).apply(*arguments))
    assert count.complete
    return count


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("head_trains", [True, False])
def test_torchs_chunked_cross_entropy(reduction, head_trains):
    x, head = torch.randn(32, 8, requires_grad=True), torch.randn(50, 8, requires_grad=head_trains)
    options = {"options": nn.LinearCrossEntropyOptions(batch_chunk_size=8), "reduction": reduction}
    count = flops_of(lambda: nn.functional.linear_cross_entropy(x, head, torch.randint(50, (32,)), **options))
    logits = 2 * 32 * 8 * 50
    assert count.complete and count.total == (2 + head_trains) * logits
    assert count.recomputed == logits * (reduction == "none")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_real_bitsandbytes(bits, device):
    layers = pytest.importorskip("bitsandbytes").nn
    layer = (
        layers.Linear4bit(64, 128, bias=False, quant_type="nf4", compute_dtype=torch.bfloat16)
        if bits == 4
        else layers.Linear8bitLt(64, 128, bias=False, has_fp16_weights=False, threshold=6.0)
    ).to(device)
    x = torch.randn(32, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    count = count_flops(layer, x)
    product = 2 * 32 * 64 * 128
    in_int8 = bits == 8 and device == "cuda"  # on a CPU it trains on the dequantised weight
    assert count.complete and layer(x).shape == (32, 128)
    assert count.by_dtype == ({"int8": product, "bf16": product} if in_int8 else {"bf16": 2 * product})


def test_cut_cross_entropy_counts_the_tokens_with_a_label():
    count = count_of(
        "cut_cross_entropy.cce.LinearCrossEntropyFunction",
        "e c bias params",
        e=r(M, 16),
        c=r(100, 16, trains=False),
        params=types.SimpleNamespace(valids=torch.arange(5)),
    )
    assert (count.forward, count.backward, count.recomputed) == (2 * 5 * 16 * 100,) * 3


@pytest.mark.parametrize("weights_train", [True, False])
def test_ligers_mlp_equals_the_layer_written_out(weights_train):
    x = r(B, T, 16)
    gate, up, down = (r(*s, trains=weights_train) for s in ((40, 16), (40, 16), (16, 40)))
    count = count_of(
        "liger_kernel.ops.mlp.LigerMLPFunction",
        "input gate_weight up_weight down_weight",
        input=x,
        gate_weight=gate,
        up_weight=up,
        down_weight=down,
    )
    assert count.total == flops_of(lambda: ((x @ gate.T).sigmoid() * (x @ up.T)) @ down.T).total
    assert count.total + count.recomputed == 18 * M * 16 * 40


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("simple_gla.chunk.ChunkSimpleGLAFunction", 2),
        ("common.fused_recurrent.FusedRecurrentFunction", 2),
        ("gated_delta_rule.fused_recurrent.FusedRecurrentFunction", 3),
        ("kda.chunk.ChunkKDAFunction", 3),
        ("generalized_delta_rule.dplr.chunk.ChunkDPLRDeltaRuleFunction", 4),
    ],
)
def test_linear_attention_costs_its_recurrence(name, products):
    count = count_of(f"fla.ops.{name}", "q k v", q=r(B, T, H, K), k=r(B, T, H, K), v=r(B, T, 2 * H, V))
    assert count.by_dtype == {"bf16": 3 * products * 2 * M * 2 * H * K * V}


WIDTH, STATE = H * V, 5
SCAN = 2 * 2 * M * WIDTH * STATE  # one product writes the state, and one reads it


@pytest.mark.parametrize(
    ("name", "parameters", "given", "forward"),
    [
        ("SelectiveScanFn", "u delta A B C", {"u": r(B, WIDTH, T), "A": r(WIDTH, STATE)}, SCAN),
        ("MambaChunkScanCombinedFn", "x dt A B C", {"x": r(B, T, H, V), "B": r(B, T, 1, STATE)}, SCAN),
        ("_Mamba3Function", "Q K V", {"Q": r(B, T, 1, STATE), "V": r(B, T, H, V)}, SCAN),
        ("_Mamba3Function", "Q K V", {"Q": r(B, T, 4, 1, STATE), "V": r(B, T, H, V)}, 4 * SCAN),
        (
            "MambaInnerFn",
            "xz conv1d_weight conv1d_bias x_proj_weight delta_proj_weight out_proj_weight out_proj_bias A",
            {
                "xz": r(B, 2 * WIDTH, T),
                "conv1d_weight": r(WIDTH, 1, 4),
                "x_proj_weight": r(2 + 2 * STATE, WIDTH),
                "delta_proj_weight": r(WIDTH, 2),
                "out_proj_weight": r(6, WIDTH),
                "A": r(WIDTH, STATE),
            },
            SCAN + 2 * M * WIDTH * (4 + 2 + 2 * STATE + 2 + 6),
        ),
        (
            "MambaSplitConv1dScanCombinedFn",
            "zxbcdt conv1d_weight D outproj_weight headdim ngroups",
            {
                "zxbcdt": r(B, T, 2 * WIDTH + 2 * STATE + H),
                "conv1d_weight": r(WIDTH + 2 * STATE, 4),
                "D": r(H),
                "outproj_weight": r(6, WIDTH),
                "headdim": V,
                "ngroups": 1,
            },
            SCAN + 2 * M * (4 * (WIDTH + 2 * STATE) + 6 * WIDTH),
        ),
    ],
)
def test_mamba(name, parameters, given, forward):
    count = count_of(f"mamba_ssm.ops.triton.ssd_combined.{name}", parameters, **given)
    assert (count.forward, count.backward) == (forward, 2 * forward)


def test_flash_attention_4():
    packed = {"q": r(M, H, K), "k": r(M, 1, K), "v": r(M, 1, V), "cu_seqlens_q": ints(0, 4, M)}
    count = count_of(
        "flash_attn.cute.interface.FlashAttnVarlenFunc",
        "q k v qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k causal window_size",
        **packed | {"cu_seqlens_k": ints(0, 4, M), "causal": True, "window_size": (None, None)},
    )
    per_pair = 3 * 2 * H * (K + V)
    assert count.by_attention == {"full": per_pair * (16 + 400), "masked": per_pair * (10 + 210)}


def operator(name, schema):
    schema = ", ".join(f"{part} = None" if "?" in part else part for part in schema.split(", "))
    kernel = torch.library.custom_op(
        name, lambda *_, **__: torch.empty(1), mutates_args=(), schema=f"({schema}) -> Tensor"
    )
    return kernel


FA3 = operator(
    "flash_attn_3::_flash_attn_forward",
    "Tensor q, Tensor k, Tensor v, Tensor? k_new, Tensor? qv, Tensor? cu_seqlens_q, Tensor? seqused_q, "
    "Tensor? seqused_k, Tensor? page_table, Tensor? leftpad_k, bool? causal, int? attention_chunk",
)


@pytest.mark.parametrize(
    ("given", "pairs"),
    [
        ({}, B * T * 100),
        ({"seqused_k": ints(7, 30)}, T * 37),
        ({"seqused_q": ints(1, 2), "seqused_k": ints(7, 30)}, 7 + 60),
        ({"seqused_k": ints(7, 30), "leftpad_k": ints(2, 0), "k_new": r(B, T, H, K)}, T * (35 + 2 * T)),
        ({"page_table": torch.zeros(B, 3).int()}, B * T * 300),
        ({"q": r(M, H, K), "cu_seqlens_q": ints(0, 4, M), "seqused_k": ints(7, 30)}, 4 * 7 + 20 * 30),
    ],
)
def test_flash_attention_3_counts_the_lengths_in_use(given, pairs):
    arguments = {"q": r(B, T, H, K), "k": r(B, 100, H, K), "v": r(B, 100, H, V)} | given
    assert flops_of(lambda: FA3(**arguments), backward=False).total == 2 * H * (K + V) * pairs


def test_flash_attention_3_in_chunks_and_with_a_latent_query():
    q, v = r(1, T, H, K), r(1, T, H, V)
    count = flops_of(lambda: FA3(q, q, v, qv=v, causal=True, attention_chunk=4), backward=False)
    assert count.by_attention == {"full": 2 * H * (K + 2 * V) * T * T, "masked": 2 * H * (K + 2 * V) * 3 * 10}


@given(
    st.integers(1, 12),
    st.integers(1, 12),
    st.sampled_from([None, 2]),
    st.sampled_from([None, 0]),
    st.integers(1, 5),
)
def test_chunked_pairs_equal_a_count_of_each_pair(queries, keys, left, right, chunk):
    def is_kept(query, key):
        near = (left is None or query - key <= left) and (right is None or key - query <= right)
        return near and query // chunk == key // chunk

    pairs = sum(is_kept(query, key) for query in range(keys - queries, keys) for key in range(keys))
    assert chunked_pairs(queries, keys, left, right, chunk) == pairs


def test_flash_attention_2_with_a_cache(monkeypatch):
    extension = types.ModuleType("flash_attn_2_cuda")
    extension.fwd_kvcache = lambda *_: torch.empty(1)
    monkeypatch.setitem(sys.modules, extension.__name__, extension)
    q, cache = r(B, 1, H, K), r(B, 100, H, K)
    count = flops_of(
        lambda: extension.fwd_kvcache(q, cache, cache, q, q, ints(7, 30), *[None] * 8, True, -1, -1)
    )
    assert count.total == 4 * H * K * (8 + 31)


@pytest.mark.parametrize("library", ["xformers_flash", "mslk_flash3"])
def test_xformers(library):
    forward = operator(
        f"{library}::flash_fwd", "Tensor query, Tensor key, Tensor value, bool is_causal, int window_left"
    )
    q = r(B, T, H, K)
    count = flops_of(lambda: forward(q, q, q, True, 1), backward=False)
    assert count.by_attention == {"full": 4 * B * H * K * T * T, "masked": 4 * B * H * K * (2 * T - 1)}


def test_torchaos_blockwise_product():
    product = operator("torchao::triton_fp8_gemm_1x128_128x1", "Tensor a, Tensor b, Tensor a_s, Tensor b_s")
    a, b = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((16, 128), (128, 32)))
    count = flops_of(lambda: product(a, b, torch.ones(16, 1), torch.ones(1, 32)))
    assert count.by_dtype == {"fp8": 2 * 16 * 128 * 32}


@pytest.fixture
def engine(monkeypatch):
    """One of Transformer Engine's modules, which has imported the functions that launch its kernels."""
    module = types.ModuleType("transformer_engine.pytorch.module.linear")
    for name, parameters in {
        "general_gemm": "A B layout",
        "general_grouped_gemm": "A B out layout",
        "fused_attn_fwd": "max_seqlen_q max_seqlen_kv cu_seqlens_q cu_seqlens_kv q k v attn_mask_type",
    }.items():
        setattr(module, name, with_signature(lambda *_, **__: torch.empty(M, 16), parameters))
    monkeypatch.setitem(sys.modules, "transformer_engine", types.ModuleType("transformer_engine"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


class Float8TensorStorage:
    def __init__(self, *shape):
        self.size = lambda: torch.Size(shape)


def test_transformer_engines_linear_layer(engine):
    x, weight, gradient = (
        Float8TensorStorage(B, T, 16),
        Float8TensorStorage(40, 16),
        Float8TensorStorage(M, 40),
    )

    class Linear(torch.autograd.Function):
        __module__ = engine.__name__
        forward = staticmethod(lambda context, _: engine.general_gemm(weight, x))

        @staticmethod
        def backward(context, _):
            engine.general_gemm(x, gradient, layout="NT")
            return engine.general_gemm(weight, gradient, layout="NN") + torch.empty(16)  # and a norm's kernel

    count = flops_of(lambda: Linear.apply(r(M, 16)))
    product = 2 * M * 16 * 40
    assert count.complete and (count.forward, count.by_dtype) == (product, {"fp8": 3 * product})


def test_transformer_engines_experts_and_attention(engine):
    experts = flops_of(lambda: engine.general_grouped_gemm([r(40, 16)] * 2, [r(3, 16), r(5, 16)], []))
    assert experts.by_dtype == {"bf16": 2 * 8 * 16 * 40}
    q = r(T, B, H, K)
    packed = r(M, H, K)
    starts = ints(0, 4, M)
    padded = flops_of(lambda: engine.fused_attn_fwd(T, T, None, None, q, q, q, attn_mask_type="causal"))
    assert padded.by_attention == {"full": 4 * B * H * K * T * T, "masked": 2 * B * H * K * T * (T + 1)}
    documents = flops_of(lambda: engine.fused_attn_fwd(20, 20, starts, starts, packed, packed, packed))
    assert documents.total == 4 * H * K * (16 + 400)
