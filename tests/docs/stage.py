"""What the manual's examples take for granted: a reader's own model, data and files, at a tiny size."""

import shutil
from pathlib import Path

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from tests.support.helpers import FIXTURES, VOCAB, Tiny, ids

FINETUNE = """
import torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(300):
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


class Module(Tiny):
    batch_size = 2

    def train_dataloader(self):
        return DataLoader(ids(rows=12), batch_size=self.batch_size)


class MyMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a @ b


def make_batch(batch_size):
    tokens = ids(rows=batch_size)
    return {"input_ids": tokens, "labels": tokens}


def names():
    """The names that an example may use without defining them."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    return {
        "torch": torch,
        "nn": nn,
        "lightning": lightning,
        "transformers": transformers,
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loader": [make_batch(2) for _ in range(12)],
        "make_batch": make_batch,
        "validate": lambda model: model(**make_batch(2)),
        "module": Module(),
        "dataset": [{"input_ids": row, "labels": row} for row in ids(rows=32)],
        "args": transformers.TrainingArguments("output", max_steps=4, report_to="none", use_cpu=True),
        "MyMatmul": MyMatmul,
    }


def put_files():
    """Puts the script and the run logs that the examples name into the working folder."""
    Path("train.py").write_text("print('trained')\n")
    Path("finetune.py").write_text(FINETUNE)
    for name in (
        "run.jsonl",
        "base.jsonl",
        "new.jsonl",
        "mfu_runs/first/mfu_run.jsonl",
        "lightning_logs/version_0/mfu_run.jsonl",
        "lightning_logs/version_1/mfu_run.jsonl",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(FIXTURES / "run_log_v1_h100.jsonl", name)
