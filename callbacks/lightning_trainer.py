"""Lightning: add `MFUCallback()` to the Trainer. The module needs no change."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from mfu_monitor import MFUCallback


class NextToken(lightning.LightningModule):
    def __init__(self, vocab: int = 1000, width: int = 128) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(vocab, width), nn.GELU(), nn.Linear(width, vocab))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch).flatten(0, 1), batch.roll(-1, 1).flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randint(1000, (480, 64)), batch_size=16)


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=1, callbacks=[MFUCallback()])
    trainer.fit(NextToken())
