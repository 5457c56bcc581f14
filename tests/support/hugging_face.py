"""A tiny Llama under the Hugging Face Trainer. It does not import Lightning."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCAB, WIDTH, INNER, LENGTH, ROWS = 50, 16, 24, 8, 2


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))


def texts(count, length=LENGTH):
    rows = torch.randint(3, VOCAB, (count, length), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def settings(kind=TrainingArguments, **options):
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": ROWS,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(**(defaults | options))


def make(*callbacks, model=None, data=None, **options):
    return Trainer(
        model or llama(),
        settings(**options),
        train_dataset=data or texts(12),
        eval_dataset=texts(2),
        callbacks=list(callbacks),
    )
