"""Adds up the weights of a transformer's body, and the multiply-adds that they cost a token: the N of 6N."""

from __future__ import annotations

from collections import defaultdict
from fractions import Fraction

from mfu_monitor.flops.config.architectures import Architecture, Experts
from mfu_monitor.flops.config.fields import Fields


class Tally:
    """Running totals, to which the model's modules are added one kind at a time."""

    def __init__(self, architecture: Architecture, config: Fields) -> None:
        self.parameters = 0
        self.unrouted = 0  # the parameters of the experts that one token does not visit
        self.multiply_adds: defaultdict[str, Fraction] = defaultdict(Fraction)  # per token, forward
        switches = (architecture.norm_weight, architecture.norm_bias)
        self._norm_vectors = sum(1 for switch in switches if config.on(switch))

    def linear(
        self, part: str, inputs: int, outputs: int, bias: bool, copies: int = 1, uses: Fraction | int = 1
    ) -> int:
        """`uses` is how often one copy runs per token. Returns the parameters added."""
        added = copies * (inputs + 1 if bias else inputs) * outputs
        self.parameters += added
        self.multiply_adds[part] += copies * inputs * outputs * uses
        return added

    def norm(self, width: int, copies: int = 1) -> None:
        self.parameters += copies * width * self._norm_vectors


def embedding_width(c: Fields) -> int:
    return c.optional_size("embedding_size") or c.width


def add_embeddings(tally: Tally, a: Architecture, c: Fields) -> None:
    """Lookups cost no FLOPs; only a projection to the model's width does."""
    narrow = embedding_width(c)
    positions = (c.optional_size("max_position_embeddings") or 0) + a.extra_positions
    tally.parameters += (c.size("vocab_size") + (c.optional_size("type_vocab_size") or 0)) * narrow
    # ELECTRA adds positions and normalises before it projects; OPT projects first, and back at the end.
    tally.parameters += positions * (narrow if a.encoder else c.width)
    if a.encoder and "embedding_size" in a.defaults:
        tally.norm(narrow)
    if narrow != c.width:
        tally.linear("embedding_projection", narrow, c.width, a.encoder, copies=1 if a.encoder else 2)
    tally.norm(c.width, a.norms(c))


def add_attention(tally: Tally, a: Architecture, c: Fields) -> int:
    """Adds the projections. Returns the multiply-adds of one query-key pair in one layer, which are 2HQ."""
    heads = c.size("num_attention_heads")
    if a.latent:
        return _add_latent_attention(tally, a, c, heads)
    head = c.optional_size("head_dim")
    if head is None:
        head, rest = divmod(c.width, heads)
        if rest:
            raise ValueError(f"the config's width of {c.width} does not divide among {heads} attention heads")
    kv_heads = a.kv_heads(c) or heads
    if heads % kv_heads:
        raise ValueError(f"the config's {heads} attention heads cannot share {kv_heads} key-value heads")
    part = "attention_projections"
    tally.linear(part, c.width, (heads + 2 * kv_heads) * head, c.on(a.qkv_bias), c.layers)
    tally.linear(part, heads * head, c.width, c.on(a.out_bias), c.layers)
    if c.on(a.qk_norm):
        tally.norm(head * (2 if a.qk_norm_over == "head" else heads + kv_heads), c.layers)
    if a.sinks:
        tally.parameters += heads * c.layers
    return 2 * heads * head


def _add_latent_attention(tally: Tally, a: Architecture, c: Fields, heads: int) -> int:
    """DeepSeek projects through a low rank. A score spans the plain and rotary sizes, and a value has its own."""
    part = "attention_projections"
    bias = c.on(a.qkv_bias)
    plain, rotary, value = map(c.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank = c.optional_size("q_lora_rank"), c.size("kv_lora_rank")
    if q_rank:
        tally.linear(part, c.width, q_rank, bias, c.layers)
    tally.linear(part, q_rank or c.width, heads * (plain + rotary), False, c.layers)
    tally.linear(part, c.width, kv_rank + rotary, bias, c.layers)  # all heads share one rotary key
    tally.linear(part, kv_rank, heads * (plain + value), False, c.layers)
    tally.linear(part, heads * value, c.width, c.on(a.out_bias), c.layers)
    tally.norm((q_rank or 0) + kv_rank, c.layers)
    return heads * (plain + rotary + value)


def add_feed_forward(tally: Tally, a: Architecture, c: Fields) -> None:
    def mlp(part: str, inner: int, bias: bool, copies: int, uses: Fraction | int = 1) -> int:
        up = tally.linear(part, c.width, 2 * inner if a.gated else inner, bias, copies, uses)
        return up + tally.linear(part, inner, c.width, bias, copies, uses)

    moe = a.experts or Experts(in_layer=lambda c, i: False)
    sparse = sum(1 for layer in range(c.layers) if moe.in_layer(c, layer))
    if sparse < c.layers:
        derived = "intermediate_size" in a.defaults and c.get("intermediate_size") is None
        inner = 4 * c.width if derived else c.size("intermediate_size")
        mlp("feed_forward", inner, c.on(a.mlp_bias), c.layers - sparse)
    if not sparse:
        return
    experts, chosen = c.size("num_experts"), c.size("num_experts_per_tok")
    if chosen > experts:
        raise ValueError(f"the config's num_experts_per_tok is {chosen}, of only {experts} experts")
    tally.linear("router", c.width, experts, moe.bias, sparse)
    routed = mlp("experts", c.size(moe.width), moe.bias, sparse * experts, Fraction(chosen, experts))
    tally.unrouted += routed // experts * (experts - chosen)
    if shared := moe.shared_width(c):
        mlp("shared_experts", shared, c.on(a.mlp_bias), sparse)
    if moe.shared_gate:
        tally.linear("shared_experts", c.width, 1, False, sparse)
