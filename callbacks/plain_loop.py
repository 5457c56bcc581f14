"""A loop of your own, with gradient accumulation and validation."""

import torch
from torch import nn

from mfu_monitor import Monitor

ACCUMULATE = 2

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Embedding(1000, 128), nn.GELU(), nn.Linear(128, 1000)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.randint(1000, (60, 16, 64), device=device)


def loss_of(batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.roll(-1, 1).flatten())


def log(metrics: dict[str, float], step: int) -> None:
    print(f"step {step}: {metrics['perf/tokens_per_s']:,.0f} tokens/s")


with Monitor(model, log=log, log_every_n_steps=10, run_log="mfu_run.jsonl") as monitor:
    for index, batch in enumerate(batches, start=1):
        with monitor.step(batch):  # micro-batches are joined until the optimizer steps
            (loss_of(batch) / ACCUMULATE).backward()
            if index % ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
        if index % 20 == 0:
            with monitor.paused(), torch.no_grad():
                print(f"validation loss {loss_of(batches[0]):.3f}")

print(monitor.summary())
