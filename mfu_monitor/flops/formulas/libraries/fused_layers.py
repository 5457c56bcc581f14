"""Whole layers in one call: fused cross-entropy heads, and Liger's MLP and experts.

As for a plain linear layer, each product costs the same again for each of its operands that needs a gradient.
"""

from __future__ import annotations

from mfu_monitor.flops.count import Executed
from mfu_monitor.flops.formulas import calls
from mfu_monitor.flops.formulas.calls import Call, Cost, FunctionFormulas, count_trained, formula, trains

_CHUNKED = "_linear_cross_entropy_batch_chunked"


def _logits(call: Call) -> int:
    """[tokens, width] @ [width, vocabulary]."""
    return 2 * call.named["input"].numel() * call.named["linear_weight"].shape[0]


def _gradients(call: Call) -> int:
    return sum(_logits(call) for name in ("input", "linear_weight") if call.get(f"compute_{name}_grad"))


@formula(f"torch_nn::{_CHUNKED}", f"torch_nn::{_CHUNKED}_no_reduction")
def _chunked_cross_entropy(call: Call) -> int:
    """torch's `linear_cross_entropy`. With a reduction, forward computes the gradients too."""
    return _logits(call) + _gradients(call)


def _chunked_cross_entropy_backward(call: Call) -> Cost:
    """Without a reduction, backward computes the logits again."""
    return Cost(_gradients(call), recomputed=_logits(call))


calls.PLAIN_FUNCTIONS.append(
    calls.PlainFunction(
        "torch.nn.modules.linear_cross_entropy", f"{_CHUNKED}_accumulator", _chunked_cross_entropy_backward
    )
)


def _cut_cross_entropy(call: Call) -> int:
    """Embeddings `e` meet the classifier `c`, but only for the tokens that have a label."""
    labelled = call.named["params"].valids
    return 2 * len(call.named["e"] if labelled is None else labelled) * call.named["c"].numel()


def _cut_cross_entropy_backward(call: Call) -> Cost:
    """It computes the logits again. Blocks of negligible gradients are skipped, and counted all the same."""
    logits = _cut_cross_entropy(call)
    gradients = logits * count_trained(call.named["e"], call.named["c"])
    return Cost(gradients, recomputed=logits, executed=Executed(least=0.0))


calls.AUTOGRAD_FORMULAS["*cut_cross_entropy.cce.LinearCrossEntropyFunction"] = FunctionFormulas(
    _cut_cross_entropy, _cut_cross_entropy_backward
)


def _gated_backward(
    call: Call, product: int, *, x: str, gate: str, up: str, down: str, routing: str = ""
) -> Cost:
    """down(act(gate(x)) * up(x)) is three equal products forward and up to six backward. Liger always runs all six.

    The keywords give the names that this call has for each tensor.
    """
    needed = count_trained(call.named[gate], call.named[up], call.named[down])
    if trains(call.named[x], call.named[gate], call.named[up], call.get(routing)):
        needed += 1  # back through `down`
    if trains(call.named[x]):
        needed += 2  # back through `gate` and `up`
    return Cost(product * needed, recomputed=product * (6 - needed))


def _mlp_product(call: Call) -> int:
    return 2 * call.named["input"].numel() * call.named["gate_weight"].shape[0]


def _mlp_backward(call: Call) -> Cost:
    weights = {"gate": "gate_weight", "up": "up_weight", "down": "down_weight"}
    return _gated_backward(call, _mlp_product(call), x="input", **weights)


def _expert_product(call: Call) -> int:
    """Each token goes through its top k experts. `down_proj` is [experts, width, hidden width]."""
    _, width, hidden = call.named["down_proj"].shape
    return 2 * call.named["top_k_index"].numel() * width * hidden


def _experts_backward(call: Call) -> Cost:
    weights = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}
    return _gated_backward(call, _expert_product(call), x="x", routing="top_k_weights", **weights)


calls.AUTOGRAD_FORMULAS["*liger_kernel*.LigerMLPFunction"] = FunctionFormulas(
    lambda call: 3 * _mlp_product(call), _mlp_backward
)
calls.AUTOGRAD_FORMULAS["*liger_kernel*.LigerFusedMoEFunction"] = FunctionFormulas(
    lambda call: 3 * _expert_product(call), _experts_backward
)
