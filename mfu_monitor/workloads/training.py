"""A language model with random weights and its training step, for the commands that measure one."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops.config.sources import read_config
from mfu_monitor.hardware.devices import selected
from mfu_monitor.hardware.matmul import exact_precision
from mfu_monitor.hardware.memory import require_room
from mfu_monitor.options import check_choice
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.workloads.gpt import GPT, GPT2_SIZES, GPTConfig

TRAINING_PRECISIONS = ("fp32", "tf32", "bf16-mixed", "bf16")
TINY = GPTConfig(layers=2, width=128, heads=4, vocab=1024)  # fast on any CPU

_SIZES = {"tiny": TINY, **GPT2_SIZES}
_ALIASES = {"small": "124M", "medium": "355M", "large": "774M", "xl": "1558M"}
_ALIASES |= {size.lower(): size for size in _SIZES}

Batch = dict[str, torch.Tensor]
Phases = Callable[[str], AbstractContextManager[object]]


@dataclass(frozen=True)
class ModelSpec:
    """What to build. `config` is a GPTConfig or a transformers config."""

    name: str
    config: Any

    @cached_property
    def sizes(self) -> GPTConfig:
        if isinstance(self.config, GPTConfig):
            return self.config
        text = self.config.get_text_config()
        heads = getattr(text, "num_attention_heads", 0)
        return GPTConfig(
            layers=text.num_hidden_layers, width=text.hidden_size, heads=heads, vocab=text.vocab_size
        )

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in self.build(1, torch.float32).parameters())

    def build(self, max_seq_len: int, dtype: torch.dtype) -> nn.Module:
        """Builds it on the default device. A table of positions that is too short is lengthened."""
        if isinstance(self.config, GPTConfig):
            context = max(self.config.context, max_seq_len)
            return GPT(dataclasses.replace(self.config, context=context)).to(dtype)
        import transformers

        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        text.use_cache = False
        needed = max_seq_len + 2  # RoBERTa's positions start at 2
        if 0 < (getattr(text, "max_position_embeddings", None) or 0) < needed:
            text.max_position_embeddings = needed
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        masked = masked and not getattr(config, "is_decoder", False)
        auto: Any = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
        return auto.from_config(config, dtype=dtype, trust_remote_code=False)

    def host_bytes(self, batch_size: int, seq_len: int, *, forward_only: bool = False) -> int:
        """A generous guess at what a step takes on a CPU, where running out kills the process."""
        sizes = self.sizes
        per_layer = 20 * sizes.width
        if not isinstance(self.config, GPTConfig):
            # Gated or routed MLPs keep more, and with dropout a CPU's attention keeps its scores.
            per_layer = 48 * sizes.width + 3 * sizes.heads * seq_len
        per_token = per_layer * (1 if forward_only else sizes.layers + 1) + 4 * sizes.vocab
        if sizes.explicit_attention:
            per_token += 3 * sizes.layers * sizes.heads * seq_len
        copies = 2 if forward_only else 5  # weights and their casts; gradients and AdamW's two moments
        return 4 * (copies * self.parameters + batch_size * seq_len * per_token)


def model_spec(name: str) -> ModelSpec:
    """Takes one of GPT-2's sizes, "tiny", or a Hugging Face config: a preset, a file, a folder or a hub name."""
    if size := _ALIASES.get(name.strip().lower()):
        return ModelSpec(size, _SIZES[size])
    try:
        values = dict(read_config(name))
    except ValueError as error:
        raise ValueError(f"{error}; the packaged GPT's sizes are {', '.join(_SIZES)}") from None
    try:
        import transformers
    except ImportError:
        extra = 'pip install "mfu-monitor[transformers]"'
        raise ModuleNotFoundError(f"a Hugging Face config needs an extra: {extra}") from None
    kind = values.pop("model_type", None)
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{name}: transformers {transformers.__version__} has no model_type {kind!r}")
    try:
        spec = ModelSpec(name, transformers.AutoConfig.for_model(kind, **values))
        if getattr(spec.config, "is_encoder_decoder", False):
            raise ValueError("it is an encoder-decoder")
        _ = spec.parameters, spec.sizes  # a bad config fails here, before anything is measured
    except Exception as error:  # transformers validates with exceptions of many kinds
        raise ValueError(f"{name} cannot be built as a language model ({describe(error)})") from None
    return spec


def custom_spec(layers: int, width: int, heads: int | None = None, vocab: int | None = None) -> ModelSpec:
    """The packaged GPT at any size. Heads are 64 wide by default, like GPT-2's."""
    heads = heads or max(1, width // 64)
    vocab = vocab or GPTConfig.vocab
    if width % heads:
        raise ValueError(f"a width of {width} does not divide into {heads} heads")
    config = GPTConfig(layers=layers, width=width, heads=heads, vocab=vocab)
    return ModelSpec(f"L{layers}-W{width}-H{heads}-V{vocab}", config)


class Training:
    """A model, its fused AdamW and their step. Run steps inside `with training.context():`."""

    def __init__(
        self,
        spec: ModelSpec,
        *,
        precision: str,
        device: torch.device,
        compiled: bool = False,
        forward_only: bool = False,
        max_seq_len: int = 1024,
        must_fit: int | None = None,
    ) -> None:
        """Raises MemoryError, before it builds anything, if a CPU has no room for a batch of `must_fit`."""
        if must_fit:
            require_room(device, spec.host_bytes(must_fit, max_seq_len, forward_only=forward_only))
        check_choice("precision", precision, TRAINING_PRECISIONS)
        if precision == "tf32" and device.type != "cuda":
            raise ValueError("tf32 needs a CUDA device")
        self.spec = spec
        self.precision = precision
        self.device = device
        self.forward_only = forward_only
        with device:
            self.model = spec.build(max_seq_len, torch.bfloat16 if precision == "bf16" else torch.float32)
        self.model.train(not forward_only)
        # It takes no memory until its first step. The rate is low so that no weight overflows.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._compiled = torch.compile(self.model, dynamic=False) if compiled else None
        self._compiled_for: torch.Size | None = None

    @contextmanager
    def context(self) -> Iterator[None]:
        """Selects the device and sets TF32 as the precision asks. Both are put back afterwards."""
        matmuls = "tf32" if self.precision == "tf32" else "fp32"
        with selected(self.device), exact_precision(self.device, matmuls):
            yield

    def batch(self, batch_size: int, seq_len: int) -> Batch:
        shape = (batch_size, seq_len)
        return {
            name: torch.randint(self.spec.sizes.vocab, shape, device=self.device)
            for name in ("input_ids", "labels")
        }

    def loss(self, batch: Batch, *, eager: bool = False) -> torch.Tensor:
        model: Callable[..., Any] = self.model
        if self._compiled is not None and not eager:
            model = self._compiled
            if batch["input_ids"].shape != self._compiled_for:
                # Dynamo keeps a few graphs for a function, whichever model ran it, and then runs it eagerly.
                torch.compiler.reset()
                self._compiled_for = batch["input_ids"].shape
        mixed = torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16-mixed")
        try:
            with torch.set_grad_enabled(not self.forward_only), mixed:
                output = model(**batch)
        finally:
            # Only the outermost autocast drops its casts of the weights, and that one is `context`'s.
            torch.clear_autocast_cache()
        return output if isinstance(output, torch.Tensor) else output["loss"]

    def step(self, batch: Batch, phase: Phases = nullcontext) -> torch.Tensor:
        """Returns the loss. `phase(name)` is entered around "forward", "backward" and "optimizer"."""
        try:
            with phase("forward"):
                loss = self.loss(batch)
            if not self.forward_only:
                with phase("backward"):
                    loss.backward()
                with phase("optimizer"):
                    self.optimizer.step()
            return loss.detach()
        finally:
            self.optimizer.zero_grad()  # after running out of memory too, so that the next step starts clean
