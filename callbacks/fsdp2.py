"""Monitor under FSDP2. It sees the layout on the model, so it needs no arguments for it.

torchrun --standalone --nproc-per-node=2 callbacks/fsdp2.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from mfu_monitor import Monitor
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from mfu_monitor.workloads.text import ByteWindows, library_source

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
model = GPT(GPTConfig(layers=2, width=64, heads=2, vocab=256, context=64)).to(device)
for block in model.blocks:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

data = ByteWindows(library_source(), 64, 40 * mesh.size())
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))

# Every rank runs the monitor. Rank 0 adds up, logs, and writes the run log.
with Monitor(model, run_log="mfu_run.jsonl", total_steps=len(loader)) as monitor:
    for batch in loader:
        with monitor.step(batch):
            model(**{name: value.to(device) for name, value in batch.items()}).backward()
            optimizer.step()
            optimizer.zero_grad()

if dist.get_rank() == 0:
    print(monitor.summary())
dist.destroy_process_group()
