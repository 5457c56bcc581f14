"""Gives each training batch its FLOP count, from the best source there is.

A count that the user gives comes first. Then the methods are tried in order, and one that fails is dropped for good:
the operators, the config formula, thop and fvcore. The tracker decides how closely each batch's operators are followed.
"""

from __future__ import annotations

import dataclasses
import importlib.util
from typing import Any

import torch
from torch import nn

from mfu_monitor.batches import BatchInfo, info_of
from mfu_monitor.flops import thop_fvcore
from mfu_monitor.flops.cache import CountCache, Shape
from mfu_monitor.flops.count import LEAST, MOST, Count, GapKind, Method, Part, count_of
from mfu_monitor.flops.from_config import ConfigCounter
from mfu_monitor.flops.given import GivenFlops
from mfu_monitor.flops.listening.listener import Heard
from mfu_monitor.flops.tracker import Tracker
from mfu_monitor.flops.watching.sharding import TensorGroup
from mfu_monitor.flops.watching.step import SOURCE, UnseenError, WatchedBatch
from mfu_monitor.options import THOP_FVCORE, Options, per_batch, require_estimator
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.precisions import precision_name
from mfu_monitor.timing.clock import Clock
from mfu_monitor.torch_compat.autograd import next_node_number
from mfu_monitor.torch_compat.freezing import TrainedWeights
from mfu_monitor.torch_compat.patching import Patches

_GIVE_A_COUNT = "Pass flops_per_batch= to give the count yourself."


def methods_for(estimator: str) -> list[str]:
    """The methods that this `estimator` argument allows, in the order in which they are tried."""
    if estimator == "auto":
        return ["operators", "formula", *filter(importlib.util.find_spec, THOP_FVCORE)]
    require_estimator(estimator)
    return [estimator]


def missing_message(count: Count) -> str:
    remedy = "Pass flops_per_batch="
    if GapKind.FORMULA_FAILED in count.gap_kinds:
        remedy = "Mend or replace the formula with mfu_monitor.register_flops"
    elif GapKind.NO_FORMULA in count.gap_kinds:
        remedy = (
            "Give the operator or autograd function that runs it a formula with mfu_monitor.register_flops, "
            "or pass flops_per_batch="
        )
    missing = "; ".join(count.missing)
    return f"the FLOP count is incomplete, so MFU is a lower bound: it lacks {missing}. {remedy}."


class Estimator:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        options: Options,
        warn_once: WarnOnce,
        *,
        clock: Clock,
        precision: str,
        group: TensorGroup,
        trains: bool = True,
    ) -> None:
        self.tracker = Tracker(model, device, clock, options.attention)
        self.listener = self.tracker.listener
        self._streak = self.tracker.streak
        self._model = model
        self._device = device
        self._options = options
        self._warn_once = warn_once
        self._group = group
        self._methods = methods_for(options.estimator)
        self._config: ConfigCounter | None = None
        self._patches = Patches()
        self._weights = TrainedWeights(model, self._patches)
        self._given = GivenFlops(model, options, trains=trains)
        # A count that is not made of operators is spread over the precisions that one watched batch ran in.
        self._mix = {precision: 1.0}
        self._bounds: dict[Part, float] = {}  # on what the hardware executes, for each FLOP of that batch
        self._needs_mix = options.peak_tflops is None or options.mamf_tflops is None
        self._last_spread: tuple[Any, Count] | None = None
        self._probe: WatchedBatch | thop_fvcore.ThopFvcoreBatch | None = None
        self._batch: Any = None
        self._info = info_of(None)

    def begin(self, batch: Any, info: BatchInfo, *, may_watch: bool = True) -> bool:
        """Begins a batch that does not continue the streak. Returns whether it is watched, which makes it slower."""
        if self._probe:
            self.abort()
        self._batch = batch
        self._info = info
        shape = None
        if self._counts_operators():
            kind = (info.structure, self._weights.flags(), self._model.training, torch.is_grad_enabled())
            shape = Shape(kind, info.dims, info.elements)
        if self.tracker.choose(shape, may_watch=may_watch):
            self._probe = self._new_probe(self._methods[0])
        elif shape is None and self._needs_mix and may_watch:
            self._probe = WatchedBatch(self._model, self._device, read_masks=False)
        self.tracker.begin(info, self._probe if isinstance(self._probe, WatchedBatch) else None)
        if self._probe is None:
            return False
        try:
            self._probe.start()
        except ours() as error:
            self._stop_watching()
            self._fall_back(describe(error))
        return True

    def _counts_operators(self) -> bool:
        return self._given.value() is None and self._methods[:1] not in ([], ["formula"])

    def listen(self) -> None:
        """Whoever gives a count, or asks for the formula, has none of the step's operators touched."""
        self.tracker.listen(self._counts_operators())

    def wake(self, *, in_batch: bool) -> None:
        """Generation is about to begin."""
        self.listen()
        self.tracker.wake(in_batch=in_batch)

    def _new_probe(self, method: str) -> WatchedBatch | thop_fvcore.ThopFvcoreBatch:
        if method in THOP_FVCORE:
            return thop_fvcore.ThopFvcoreBatch(self._model, method)
        # Reading a mask waits for the device, which a mere re-check of the full count need not do.
        read = not self.tracker.cache.is_recheck or self._options.attention == "masked"
        return WatchedBatch(self._model, self._device, read_masks=read)

    def close(self) -> None:
        self.abort()
        self.listener.stop()
        self._patches.remove()

    def pause(self, paused: bool) -> None:
        self.tracker.forget_allocations()
        self.listener.operators.is_paused = paused
        if self._probe:
            self._probe.pause(paused)

    def abort(self) -> None:
        self._stop_watching()
        self._batch = None
        self.tracker.abandon()

    def _stop_watching(self) -> None:
        if self._probe:
            self._probe.stop()
        self._probe = None  # only now, so that a stop which a signal cut short is made again

    def end(self, updated: bool) -> Count | None:
        """The batch's count, without any generation. `updated` says that the optimizer's step was in it."""
        tracker = self.tracker
        nodes = next_node_number() - self._streak.first_node
        if nodes == self._streak.nodes:  # the path of a steady step on a GPU
            return tracker.count
        if not tracker.has_begun:
            return tracker.end_repeat(nodes)
        heard = tracker.end(nodes)
        probe, batch = self._probe, self._batch
        self._stop_watching()
        self._batch = None
        if error := self.listener.operators.error:
            message = f"the steps' operators cannot be followed ({describe(error)})"
            self._warn_once("listening", f"{message}, so FLOPs are estimated from the watched steps.")
        if probe or tracker.shape is None:
            return self._by_other_means(probe, batch, heard)
        # A streak would not see the flags of sharded weights change, nor a count that a property computes.
        may_repeat = self._weights.all_patched and not self._given.is_computed
        return tracker.unwatched(tracker.shape, heard, updated=updated, may_repeat=may_repeat)

    def _by_other_means(
        self, probe: WatchedBatch | thop_fvcore.ThopFvcoreBatch | None, batch: Any, heard: Heard
    ) -> Count | None:
        count = None
        try:
            count = self._learn(probe, heard) if probe else None
        except UnseenError as error:
            self._go_without_watching(error)
        except ours() as error:
            self._fall_back(describe(error))
        if (given := self._given.value()) is not None:  # a module may have set it during this very step
            return self._given_count(given, batch)
        if self._methods[:1] == ["formula"]:
            try:
                return self._formula_count()
            except ours() as error:
                self._drop_method(describe(error))
        return count

    def _learn(self, probe: WatchedBatch | thop_fvcore.ThopFvcoreBatch, heard: Heard) -> Count | None:
        self._weights.look_again()
        self._given.look_again()
        shape = self.tracker.shape
        if isinstance(probe, thop_fvcore.ThopFvcoreBatch):
            method = self._methods[0]
            count = count_of(probe.result(), thop_fvcore.source(method), Method(method))
            replay_s = 0.0
        else:
            trace = probe.result(replay=shape is not None)
            self._group.settle(trace)
            source = f"{SOURCE}, with compiled code replayed on fake tensors" if probe.replayed else SOURCE
            count = count_of(trace, source, Method.OPERATORS, self._group.ranks)
            replay_s = probe.replay_s
        if total := count.total("full"):
            self._mix = {precision: flops / total for precision, flops in count.by_precision("full").items()}
            counted = count.total(self._options.attention) or total
            self._bounds = {
                p: flops / counted for p, flops in count.parts.items() if p.convention in (LEAST, MOST)
            }
        self._needs_mix = False
        self._last_spread = None
        if shape is None or self._given.value() is not None:
            return None
        if GapKind.COMPILED in count.gap_kinds and self._formula_is_next():
            self._methods.pop(0)
            return None
        count = self.tracker.learn(shape, heard, count, replay_s)
        if not (count.missing or total or heard.generations):
            message = f"a batch ran no matmul, convolution or attention on {self._device}, so it has no MFU."
            self._warn_once("empty", f"{message} {_GIVE_A_COUNT}")
        return self._reported(count)

    def _reported(self, count: Count) -> Count:
        if count.missing:
            self._warn_once(" ".join(count.missing), missing_message(count))
        return count

    def _formula_is_next(self) -> bool:
        try:
            return self._methods[1:2] == ["formula"] and bool(self._formula_count())
        except ours(ValueError):
            return False

    def _go_without_watching(self, error: UnseenError) -> None:
        if error.autocast:
            self._mix = {precision_name(error.autocast): 1.0}
            self._last_spread = None
        elif self._needs_mix and self._mix.keys() & {"fp32", "tf32"}:  # autocast may be on inside the call
            self._assume_mix(str(error))
        self._needs_mix = False
        if self.tracker.shape is None:
            return
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # thop and fvcore run the forward pass for real, which may wait for ranks that do not.
            self._methods = [method for method in self._methods if method not in THOP_FVCORE]
        self._fall_back(str(error))

    def _assume_mix(self, reason: str) -> None:
        message = f"the step's dtype could not be seen ({reason})"
        self._warn_once("mix", f"{message}, so it is taken to be {', '.join(self._mix)}")

    def _fall_back(self, reason: str) -> None:
        self._needs_mix = False
        if self.tracker.shape is None:
            self._assume_mix(reason)
        else:
            if self._methods[1:2] == ["formula"] and not self._formula_is_next():
                del self._methods[1]
            self._drop_method(reason)

    def _drop_method(self, reason: str) -> None:
        failed = self._methods.pop(0)
        self.tracker.cache = CountCache(self._options.attention)
        sequel = f'estimator="{self._methods[0]}" takes over.' if self._methods else _GIVE_A_COUNT
        self._warn_once(failed, f'estimator="{failed}" could not count FLOPs ({reason}). {sequel}')

    def _formula_count(self) -> Count:
        self._config = self._config or ConfigCounter(self._model)
        count = self._config.count(self._info.token_shapes, none_frozen=0 not in self._weights.flags())
        if self._last_spread is None or self._last_spread[0] is not count:
            self._last_spread = count, self._spread(self._reported(count))
        return self._last_spread[1]

    def _given_count(self, given: Any, batch: Any) -> Count | None:
        try:
            flops = per_batch(given, batch)
        except ours() as error:
            self._warn_once("flops_per_batch", f"flops_per_batch gave no count ({describe(error)})")
            return None
        if self._last_spread is None or self._last_spread[0] != flops:
            parts = {Part(self._options.attention, recomputed=False, precision=""): flops}
            count = Count(parts, self._given.source, method=Method.GIVEN)
            self._last_spread = flops, self._spread(count)
        return self._last_spread[1]

    def _spread(self, count: Count) -> Count:
        """Divides a count that knows no precisions among those of the watched batch."""
        parts = {
            Part(part.convention, part.recomputed, precision): flops * share
            for part, flops in count.parts.items()
            for precision, share in self._mix.items()
        }
        total = count.total(self._options.attention)
        parts |= {part: total * share for part, share in self._bounds.items()}
        return dataclasses.replace(count, parts=parts)
