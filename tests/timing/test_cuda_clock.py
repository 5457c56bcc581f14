"""The CUDA clock's bookkeeping, on a simulated card whose own clock drifts."""

from types import SimpleNamespace

import pytest
import torch

from mfu_monitor.timing.clock import CudaClock
from mfu_monitor.timing.timeline import Timeline


@pytest.fixture
def card(monkeypatch, clock):
    card = SimpleNamespace(busy_until=0.0, events=0, records=0, one_queue=False)

    class Event:
        def __init__(self, *args, **kwargs):
            card.events += 1

        def record(self, stream="training"):
            card.records += 1
            queued = stream == "training" or card.one_queue
            self.at = max(clock.now, card.busy_until) if queued else clock.now

        def query(self):
            clock.advance(1e-6)
            return self.at <= clock.now

        def elapsed_time(self, other):
            assert max(self.at, other.at) <= clock.now
            return (other.at - self.at) * 1000 * 1.00002

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch, "Stream", lambda device: "idle")
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda index: "training")
    return card


@pytest.mark.parametrize("one_queue", [False, True])
@pytest.mark.parametrize(("loading_s", "waited_s"), [(0.02, 0), (0.25, 0.15)])
def test_times_and_waits_over_a_long_run(card, clock, loading_s, waited_s, one_queue):
    card.one_queue = one_queue
    timeline, spans, readings = Timeline(CudaClock(torch.device("cuda", 0))), [], []
    for _ in range(3000):
        clock.advance(loading_s)
        timeline.start_batch()
        card.busy_until = max(card.busy_until, clock.now) + 0.1
        clock.now = max(clock.now, card.busy_until - 0.25)  # its queue is full
        spans.append(timeline.end_batch())
        while spans and timeline.clock.is_ready(spans[0].end):
            readings.append(timeline.read(spans.pop(0)))
    seconds, waits, _ = zip(*readings[5:], strict=True)
    assert seconds == pytest.approx([0.1 + waited_s] * len(seconds), abs=1e-3)
    assert waits == pytest.approx([waited_s] * len(waits), abs=1e-3)
    # One event a step and one a second, unless no stream is ever idle.
    assert card.records < (6800 if one_queue else 3800)
