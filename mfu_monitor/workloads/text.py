"""Training data that needs no download: the source of Python's own library, which is on every machine."""

from __future__ import annotations

import sysconfig
from pathlib import Path

import torch
from torch.utils.data import Dataset

MAX_BYTES = 8 << 20


def library_source() -> bytes:
    folder = Path(sysconfig.get_path("stdlib"))
    text = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    if len(text) < 100_000:
        raise ValueError(f"this Python has no library source in {folder} to train on")
    return text[:MAX_BYTES]


class ByteWindows(Dataset[dict[str, torch.Tensor]]):
    """`count` windows of the text at seeded random places, each byte a token."""

    def __init__(self, text: bytes, length: int, count: int) -> None:
        self._bytes = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
        self._length = length
        generator = torch.Generator().manual_seed(0)
        self._starts = torch.randint(len(text) - length, (count,), generator=generator).tolist()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = self._bytes[self._starts[index] :][: self._length + 1]
        return {"input_ids": window[:-1], "labels": window[1:]}
