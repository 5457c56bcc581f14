"""Six training runs as people first write them, each with the changes that an expert would make by hand.

The benchmarks of `tune` and `explain` share them, and `python benchmarks/first_drafts.py NAME` trains one. On a CPU
they are tiny, which is only good for trying a script.
"""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers.modeling_utils  # slow, so it is not left for a turn on the device
from filelock import FileLock
from torch.nn import functional

from mfu_monitor.workloads.gpt import GPT, GPTConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHANGES = {
    "resnet50": ("channels_last", "cudnn_benchmark", "compile"),
    "qwen": ("fused_optimizer", "compile", "fused_loss"),
    "lora": ("no_checkpointing", "compile", "fused_loss"),
    "moe": ("grouped_experts", "fused_optimizer", "compile", "fused_loss"),
    "bert": ("pad_to_longest", "compile"),
    "gpt": ("no_item", "compile"),
}
DRAFTS = tuple(CHANGES)
_LOCK = FileLock(os.path.join(tempfile.gettempdir(), "mfu-monitor-benchmarks.lock"))


class Draft(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    batch: Any
    step: Callable[[], None]


@contextlib.contextmanager
def turn():
    """Lets several processes compile side by side, and have the device to themselves for timing."""
    with _LOCK:
        try:
            yield
        finally:
            if DEVICE == "cuda" and _LOCK.lock_counter == 1:
                torch.cuda.synchronize()
                gc.collect()
                torch.cuda.empty_cache()


def _size(on_gpu, on_cpu):
    return on_gpu if DEVICE == "cuda" else on_cpu


def _resnet50(on):
    import timm

    model = timm.create_model(_size("resnet50", "resnet10t"))
    images = torch.randn(_size((256, 3, 224, 224), (4, 3, 32, 32)))
    classes = torch.randint(1000, images.shape[:1])
    torch.backends.cudnn.benchmark = "cudnn_benchmark" in on
    if "channels_last" in on:
        model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    if "compile" in on:
        model.compile()
    return model, (images, classes), lambda: functional.cross_entropy(model(images), classes)


def _config(kind, vocab, width, layers, heads, key_heads, **more):
    return kind(
        vocab_size=_size(vocab, 512),
        hidden_size=_size(width, 64),
        num_hidden_layers=_size(layers, 2),
        num_attention_heads=_size(heads, 2),
        num_key_value_heads=_size(key_heads, 1),
        use_cache=False,
        **more,
    )


def _language_model(model, on, shape, wrapped=None):
    ids = torch.randint(model.config.vocab_size, _size(shape, (2, 32)))
    batch = {"input_ids": ids, "labels": ids}
    outer = wrapped or model
    if "compile" in on:
        for layer in model.model.layers:
            layer.compile()
    if "fused_loss" not in on:
        return outer, batch, lambda: outer(**batch).loss

    @torch.compile
    def head_with_loss(hidden):
        return functional.cross_entropy(
            model.lm_head(hidden).flatten(0, 1).float(), ids.roll(-1, 1).flatten()
        )

    return outer, batch, lambda: head_with_loss(model.model(ids).last_hidden_state)


def _qwen(on):
    more = {"intermediate_size": _size(4864, 128), "tie_word_embeddings": True}
    config = _config(transformers.Qwen2Config, 151936, 896, 24, 14, 2, **more)
    return _language_model(transformers.Qwen2ForCausalLM(config), on, (8, 1024))


def _lora(on):
    import peft

    more = {"intermediate_size": _size(8192, 128), "tie_word_embeddings": True}
    config = _config(transformers.LlamaConfig, 128256, 2048, 16, 32, 8, **more)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    if "no_checkpointing" not in on:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return _language_model(model, on, (4, 2048), adapted)


def _moe(on):
    more = {"moe_intermediate_size": _size(512, 32), "num_experts": 32, "num_experts_per_tok": 4}
    config = _config(transformers.Qwen3MoeConfig, 32000, 1024, 4, 16, 4, head_dim=64, **more)
    experts = "grouped_mm" if "grouped_experts" in on else "eager"
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation=experts
    )
    return _language_model(model, on, (8, 2048))


def _bert(on):
    """Texts of 32 to 128 tokens, padded to 512."""
    config = transformers.BertConfig(**_size({}, {"hidden_size": 48, "num_hidden_layers": 2}))
    model = transformers.BertForSequenceClassification(config)
    if "compile" in on:
        for layer in model.bert.encoder.layer:
            layer.compile()
    rows, length = _size(128, 2), 128 if "pad_to_longest" in on else 512
    batch = {
        "input_ids": torch.randint(config.vocab_size, (rows, length)),
        "attention_mask": (torch.arange(length) < torch.randint(32, 129, (rows, 1))).long(),
        "labels": torch.randint(2, (rows,)),
    }
    return model, batch, lambda: model(**batch).loss


def _gpt(on):
    """`build` makes it log the norm of each weight and of its gradient."""
    config = _size(
        GPTConfig(layers=12, width=768, heads=12), GPTConfig(layers=2, width=32, heads=2, vocab=512)
    )
    model = GPT(config)
    if "compile" in on:
        for block in model.blocks:
            block.compile()
    ids = torch.randint(config.vocab, _size((16, 1024), (2, 32)))
    batch = {"input_ids": ids, "labels": ids.roll(-1, 1)}
    return model, batch, lambda: model(**batch)


_BUILDERS = {"resnet50": _resnet50, "qwen": _qwen, "lora": _lora, "moe": _moe, "bert": _bert, "gpt": _gpt}


def build(name, on=()):
    """The draft of this name, with the changes `on`."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, batch, loss_of = _BUILDERS[name](set(on))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    is_fused = "fused_optimizer" in on or name == "gpt"
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=is_fused or None)
    norms = []

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = loss_of()
        loss.backward()
        if name == "gpt" and "no_item" not in on:
            norms[:] = [(weight.norm().item(), weight.grad.norm().item()) for weight in weights]
        optimizer.step()
        optimizer.zero_grad()

    return Draft(model, optimizer, batch, step)


if __name__ == "__main__":
    draft = build(sys.argv[1])
    for _ in range(2000):
        draft.step()
