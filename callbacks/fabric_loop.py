"""Lightning Fabric: give `Monitor` the model that `setup` returns, and `log_dict` to reach Fabric's loggers."""

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from mfu_monitor import Monitor

fabric = Fabric(loggers=CSVLogger("logs"))
fabric.launch()
model = nn.Sequential(nn.Embedding(1000, 128), nn.GELU(), nn.Linear(128, 1000))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
loader = fabric.setup_dataloaders(DataLoader(torch.randint(1000, (320, 32)), batch_size=16))

with Monitor(model, log=fabric.log_dict, total_steps=len(loader)) as monitor:
    for batch in loader:
        with monitor.step(batch):
            loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.roll(-1, 1).flatten())
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

fabric.logger.finalize("success")
fabric.print(monitor.summary())
