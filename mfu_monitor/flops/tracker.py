"""Follows the operators' count from batch to batch, by the cheapest means that keeps it right.

watched     every operator is seen (flops/watching). The first batches of a kind, and a few that the cache chooses
heard       the heavy operators are (flops/listening), and the cache adds what watching saw beside them
foretold    on a GPU: from the batch's sizes and the allocator, once that has been right for a while (forecast.py)
repeated    on a GPU: the count of the batch before, while the steps do not change at all (streak.py)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from mfu_monitor.batches import BatchInfo, info_of
from mfu_monitor.flops.cache import CountCache, Shape
from mfu_monitor.flops.count import Count, GapKind
from mfu_monitor.flops.forecast import Forecast
from mfu_monitor.flops.listening.generation import Generation
from mfu_monitor.flops.listening.inputs import Sizes
from mfu_monitor.flops.listening.listener import Heard, Listener
from mfu_monitor.flops.listening.sums import GRAPH
from mfu_monitor.flops.streak import Outcome, Streak
from mfu_monitor.flops.watching.step import WatchedBatch
from mfu_monitor.timing.clock import Clock
from mfu_monitor.torch_compat import allocations
from mfu_monitor.torch_compat.internals import graphs_compiled


class Extras(NamedTuple):
    """What listening tells of a batch beside its count."""

    sizes: Sizes | None = None
    generations: Sequence[Generation] = ()
    # Call it once the device has finished. The batch's count is provisional until then.
    late_count: Callable[[], Count] | None = None


class Tracker:
    def __init__(self, model: nn.Module, device: torch.device, clock: Clock, attention: str) -> None:
        requested = allocations.requested_bytes(device)
        self.listener = Listener(model, device, clock)
        self.streak = Streak(model, requested)
        self.cache = CountCache(attention)
        self.shape: Shape | None = None  # of the latest batch, unless its count has another source
        self.count: Count | None = None  # the latest, which a streak repeats
        self.extras: Extras | None = None
        self.has_begun = False  # unlike a batch of a streak
        self._forecast = Forecast(requested, attention)
        self._device = device
        self._clock = clock
        self._info = info_of(None)
        self._is_foretold = False
        self._graphs = 0  # compiled before the batch
        self._nodes = 0  # in the latest one's autograd graph

    def choose(self, shape: Shape | None, *, may_watch: bool) -> bool:
        """Call this as a batch begins that does not continue a streak. Returns whether it should be watched."""
        self._end_streak()
        self.shape = shape
        is_watched = shape is not None and may_watch and self.cache.should_watch(shape)
        self._is_foretold = shape is not None and not is_watched and self._forecast.covers(shape)
        self.listen(shape is not None and not self._is_foretold)
        return is_watched

    def begin(self, info: BatchInfo, watch: WatchedBatch | None) -> None:
        self.has_begun = True
        self._info = info
        self._graphs = graphs_compiled()
        self.listener.begin(info, watch)

    def listen(self, is_wanted: bool) -> None:
        if is_wanted and not self.listener.operators.error:
            self.listener.start()
        else:
            self.listener.stop()

    def wake(self, *, in_batch: bool) -> None:
        """Generation is about to begin, which only listening can count."""
        if in_batch and self.streak.nodes >= 0:
            self.listener.begin(self._info, None)
        self._end_streak()
        self._forecast.doubt()

    def _end_streak(self, *, surprised: bool = False) -> None:
        if self.streak.nodes >= 0:
            self.cache.skip(self.streak.end(surprised=surprised))
            self._forecast.doubt(surprised=surprised)

    def abandon(self) -> None:
        self.has_begun = False
        self.listener.abandon()
        self.forget_allocations()

    def forget_allocations(self) -> None:
        """Something other than a batch has run, or is about to."""
        self.streak.forget_allocations()
        self._forecast.forget_allocations()

    def end_repeat(self, nodes: int) -> Count | None:
        """Returns the count of a batch that began as a repeat, and then made another graph or generated."""
        heard = self.listener.end(trained=nodes > 0)
        self._end_streak(surprised=True)
        self.extras = Extras(self.extras and self.extras.sizes, heard.generations)
        return self.count if nodes == self._nodes else _estimated(self.count)

    def end(self, nodes: int) -> Heard:
        """`unwatched` or `learn` must follow, if the batch has a shape."""
        heard = self.listener.end(trained=nodes > 0)
        self.has_begun = False
        self._nodes = nodes
        self.extras = Extras(heard.sizes, heard.generations)
        return heard

    def unwatched(self, shape: Shape, heard: Heard, *, updated: bool, may_repeat: bool) -> Count | None:
        """Returns the count of a batch that was not watched. `updated` says that the optimizer's step was in it."""
        cache, sums = self.cache, heard.sums
        if self.listener.operators.error:
            self.count = _estimated(cache.latest(shape))
        elif self._is_foretold:
            self.count = self._forecast.count(self._nodes, updated)
        elif sums.late and self._device.type != "cpu":
            self.extras = Extras(heard.sizes, heard.generations, lambda: cache.count(shape, sums.settle()))
        else:
            self.count = cache.count(shape, sums.settle())
        if graphs_compiled() != self._graphs:  # and the compiler may have timed products of its own
            self.count = _estimated(self.count)
        count = self.count if heard.may_repeat and self.count and not self.count.estimated else None
        outcome = Outcome(self._nodes, count.parts, count.missing, str(heard.sizes)) if count else None
        self.streak.note(outcome if may_repeat else None)
        if count is None or heard.sizes:
            self._forecast.doubt()
        elif not self._is_foretold:
            self._forecast.learn(self._nodes, updated, count)
        return self.count

    def learn(self, shape: Shape, heard: Heard, count: Count, replay_s: float) -> Count:
        """Passes a watched batch's count to the cache. Returns the count to use for that batch."""
        before = self.cache.latest(shape)
        is_hidden = GapKind.COMPILED in count.gap_kinds and heard.sums.has(GRAPH)
        if is_hidden and before and before.total("full") > count.total("full"):
            count = before  # the work was seen before a CUDA graph hid it
        if heard.sums.late:
            self._clock.wait(self._clock.mark())
        compiled = graphs_compiled() != self._graphs
        self.cache.learn(
            shape,
            heard.sums.settle(),
            count,
            compiled=compiled,
            generated=bool(heard.generations),
            replay_s=replay_s,
        )
        self.listener.operators.find_operators()
        self.streak.note(None)
        self._forecast.doubt()
        self.count = count
        return count

    def check_streak(self, steps: int, time: float) -> int:
        """Call this after a step, from `streak.check_at` on. Returns how many of the latest steps got a stale count."""
        if stale := self.streak.check(steps, time):
            self._end_streak(surprised=True)
        elif self.shape and self.streak.start(self.cache.repeats_allowed(self.shape)):
            self.listener.stop()
            if self.extras and not self.extras.sizes:
                self.extras = None
        return stale


def _estimated(count: Count | None) -> Count | None:
    return count and replace(count, estimated=True)
