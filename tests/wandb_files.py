"""Reads a finished offline wandb run back from its file."""

import json
import struct

BLOCK, HEADER = 32768, 7


def records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, payload = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(payload)
            payload = b""


def history(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records(folder)
        if record.HasField("history")
    ]
