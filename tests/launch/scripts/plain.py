"""A script that knows nothing of us: `plain.py HABIT...`. Each step is two batches of 4 x 8 tokens."""

import contextlib
import os
import signal
import sys

import torch
from torch import nn


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            assert "mfu_monitor.monitor" not in sys.modules and "torch._dynamo" not in sys.modules
        return torch.arange(32).view(4, 8) + index


def main(habits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Dropout(0.1), nn.Linear(16, 50))
    worker = {"num_workers": 1, "multiprocessing_context": "spawn"} if "worker" in habits else {}
    batches = torch.utils.data.DataLoader(Tokens(), batch_size=None, **worker)
    global optimizer  # which outlives the wandb run, as in a script without functions
    optimizer = torch.optim.AdamW(model.parameters())
    for index, batch in enumerate(batches, start=1):
        loss = model(batch).square().mean()
        if index == 10 and "crash" in habits:
            raise ArithmeticError("the script's own")
        if index == 10 and "interrupt" in habits:
            os.killpg(0, signal.SIGINT)
        loss.backward()
        if index % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            if "wandb" in habits:
                sys.modules["wandb"].log({"loss": loss.item()})
    return model[2].weight.flatten().tolist(), torch.rand(1).item()


if __name__ == "__main__":
    with __import__("wandb").init() if "wandb" in sys.argv else contextlib.nullcontext():
        result = main(sys.argv[1:])
    print(result)
