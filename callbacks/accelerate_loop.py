"""Accelerate: give `Monitor` the prepared model. Registered for checkpointing, its totals carry across a resume."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from mfu_monitor import Monitor

accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Embedding(1000, 128), nn.GELU(), nn.Linear(128, 1000))
loader = DataLoader(torch.randint(1000, (320, 32)), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

with Monitor(model, log=accelerator.log) as monitor:
    accelerator.register_for_checkpointing(monitor)
    for batch in loader:
        with monitor.step(batch), accelerator.accumulate(model):  # joined until the optimizer really steps
            loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.roll(-1, 1).flatten())
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    with monitor.paused("checkpoint"):
        accelerator.save_state("checkpoint")

accelerator.print(monitor.summary())
accelerator.end_training()
