"""Reads a finished wandb run back from its file."""

import functools
import json
import struct

import pytest

BLOCK, HEADER = 32768, 7


def records(folder):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # an old wandb may still be writing after `finish`

    (path,) = folder.glob("wandb/*run-*/*.wandb")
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


def _latest(folder, kind):
    values = {}
    for record in records(folder):
        updates = record.history.item if kind == "summary" else []  # each row overwrites the summary
        for item in (*updates, *getattr(record, kind).update):
            values[item.key or ".".join(item.nested_key)] = json.loads(item.value_json)
    return values


def summary(folder):
    return _latest(folder, "summary")


def config(folder):
    return _latest(folder, "config")


def axes(folder):
    """The step key that each metric was last defined with."""
    return {r.metric.name: r.metric.step_metric for r in records(folder) if r.metric.step_metric}


def table(folder, chart):
    (path,) = folder.glob(f"wandb/offline-run-*/files/media/table/{chart}_table*.json")
    return json.loads(path.read_text())["data"]


def column(rows, key, axis="_step"):
    return [(row[axis], row[key]) for row in rows if key in row]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The module, with offline runs and all their files in the test's folder."""
    import wandb

    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    quiet = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False}
    settings = wandb.Settings(root_dir=str(tmp_path), disable_git=True, **quiet)
    monkeypatch.setattr(wandb, "init", functools.partial(wandb.init, settings=settings))
    yield wandb
    wandb.finish()
