"""The run log's format: JSON Lines, each line a record with a "type". docs/formats.md describes it.

When a record is read, a field that is absent has its default, and a field or a type that is unknown is skipped.
"""

from __future__ import annotations

from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import Drop, Header, RunWarning
from mfu_monitor.schema.summary import Summary

FORMAT = "mfu-monitor-run-log"
VERSION = 1
FILE_NAME = "mfu_run.jsonl"

# Beside these there is "step", which has a step's number, its kind and the keys of schema/metrics.py.
RECORDS: dict[str, type] = {
    "header": Header,
    "summary": Summary,
    "explain": Explanation,
    "batch_size": BatchSizes,
    "warning": RunWarning,
    "drop": Drop,
}
