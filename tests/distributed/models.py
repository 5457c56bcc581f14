"""A small transformer whose FLOPs are known, and the ways to spread it over ranks."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.helpers import VOCAB, WIDTH


class Block(nn.Module):
    """Attention with four heads, then an MLP."""

    def __init__(self, gather=lambda x: x):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gather = gather

    def forward(self, x):
        parts = self.q(x), self.gather(self.k(x)), self.gather(self.v(x))
        heads = (part.unflatten(-1, (-1, WIDTH // 4)).transpose(1, 2) for part in parts)
        x = x + self.o(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


def transformer(layers=2, **options):
    torch.manual_seed(0)
    blocks = (Block(**options) for _ in range(layers))
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.Linear(WIDTH, VOCAB))


def transformer_flops(rows, length, layers=2):
    """Returns 6N + 12LHQT for each token."""
    weights = layers * (4 + 8) * WIDTH**2 + WIDTH * VOCAB
    return rows * length * (6 * weights + 12 * layers * WIDTH * length)


def shard(net, mesh):
    for part in [*net[1:-1], net]:
        fully_shard(part, mesh=mesh)
    return net


def split(net, mesh, attention=True):
    """The embedding and the head stay whole, so every rank repeats them."""
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if attention:
        plan |= {
            "q": ColwiseParallel(),
            "k": ColwiseParallel(),
            "v": ColwiseParallel(),
            "o": RowwiseParallel(),
        }
    for block in net[1:-1]:
        parallelize_module(block, mesh, plan)
    return net


def replica_batches(replica, rows=4, length=25):
    return [torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(replica))] * 4
