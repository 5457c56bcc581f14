"""A script with needless checkpointing: `tunable.py plain|lightning|trainer HABIT...`.

Its clock is its own. A block's forward pass takes 100 ms and 10 ms a sample, and far longer beyond 16.
"""

import itertools
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.tunable import Clock

kind, *habits = sys.argv[1:]
clock = Clock().install()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 16), nn.Linear(16, width)

    def forward(self, x):
        clock.now += 0.1 + 0.01 * len(x) + 1.0 * max(len(x) - 16, 0)
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width = 12 if "wider" in habits else 8
        self.first = nn.Linear(4, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])

    def forward(self, x, labels=None):
        if len(x) > (12 if self.training else 6) and "small" in habits:
            raise torch.OutOfMemoryError("CUDA out of memory")
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return {"loss": x.square().mean()}


torch.manual_seed(0)
model, rows = Net(), [{"x": row, "labels": 0} for row in torch.randn(64, 4)]
if "wandb" in habits:
    __import__("wandb").init(mode="offline").log({"loss": 1})

if kind == "plain":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = 0
    loader = DataLoader(rows, batch_size=4, shuffle=True)
    epochs = itertools.repeat(loader, 100 if "indexed" in habits else 1)
    for index, batch in itertools.chain.from_iterable(map(enumerate, epochs)):
        if "indexed" in habits and index >= len(loader):
            raise IndexError("the table of losses is full")
        loss = model(**batch)["loss"]
        loss.backward()
        if "brittle" in habits and optimizer.defaults["fused"]:
            raise ArithmeticError("it cannot be fused")
        optimizer.step()
        optimizer.zero_grad()
        if "RANK" in os.environ:
            torch.distributed.all_reduce(loss.detach())
        if (steps := steps + 1) == 12 and "short" in habits:
            break
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
    if "monitor" in habits:
        with __import__("mfu_monitor").Monitor(model) as monitor:
            print(monitor.summary())
elif kind == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.net(**batch)["loss"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    callbacks = [__import__("mfu_monitor").MFUCallback()] if "monitor" in habits else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        enable_progress_bar=False,
        callbacks=callbacks,
    )
    trainer.fit(Module(), DataLoader(rows, batch_size=4), DataLoader(rows[:32], batch_size=4))
else:
    from tests.support import hugging_face

    hugging_face.make(model=model, data=rows, save_strategy="steps", save_steps=5).train()
print("the script's end")
