"""A LightningModule whose batch size can be searched for."""

import lightning
import torch
from torch.utils.data import DataLoader

from tests.support.helpers import TinySteps, ids


class SearchableSteps(TinySteps):
    def __init__(self, batch_size=1, limit=6, rows=60):
        super().__init__()
        self.net.append(torch.nn.BatchNorm1d(8))
        self.batch_size, self.limit, self.data, self.seen = batch_size, limit, ids(rows), []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.seen.append(len(batch))
        if len(batch) > self.limit:
            raise torch.OutOfMemoryError
        if self.logger:
            self.logger.log_metrics({"own": 1.0})
        return loss

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.01, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Searchable(SearchableSteps, lightning.LightningModule):
    pass
