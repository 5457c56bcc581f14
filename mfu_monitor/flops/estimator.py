"""Gives each training batch its FLOP count, from the best source there is."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from mfu_monitor.batches import BatchInfo
from mfu_monitor.flops.cache import CountCache
from mfu_monitor.flops.count import Count, count_of
from mfu_monitor.flops.internals import next_node_number
from mfu_monitor.flops.step import WatchedBatch
from mfu_monitor.notices import Notices, describe
from mfu_monitor.options import Options, per_batch

_requires_grad = attrgetter("requires_grad")
_GIVE_A_COUNT = "Pass flops_per_batch= to give the count yourself."


class Estimator:
    def __init__(
        self, model: nn.Module, device: torch.device, options: Options, notices: Notices, precision: str
    ) -> None:
        self._model, self._device, self._options, self._notices = model, device, options, notices
        self._cache = CountCache(options.attention)
        self._parameters = list(model.parameters())
        # A count that comes from elsewhere is spread over the precisions that one watched batch ran in.
        self._mix = {precision: 1.0}
        self._needs_mix = options.peak_tflops is None or options.mamf_tflops is None
        self._broken = False
        self._watch: WatchedBatch | None = None
        self._key: Hashable = None
        self._dims: tuple[int, ...] = ()
        self._first_node = 0
        self._count: Count | None = None
        self._given: Any = None
        self._batch: Any = None
        self._last_given: tuple[float, Count] | None = None

    def begin(self, batch: Any, info: BatchInfo) -> bool:
        """Returns whether this batch is watched, which makes it slower."""
        self._count, self._given = None, self._given_flops()
        if self._given is not None:
            self._batch = batch
            watch, read_masks = self._needs_mix, False
        else:
            trainable = bytes(map(_requires_grad, self._parameters))
            self._key = (info.structure, trainable, self._model.training, torch.is_grad_enabled())
            self._dims, self._first_node = info.dims, next_node_number()
            self._count, watch = self._cache.next_batch(self._key, info.dims)
            # Reading a mask waits for the device, which a mere re-check of the full count need not do.
            read_masks = watch and (
                self._count is None or self._options.attention == "masked" or self._cache.varies(self._key)
            )
            if self._count is None and not watch:
                message = (
                    f"batches change too often to watch them all, so some have no FLOP count. {_GIVE_A_COUNT}"
                )
                self._notices.once("uncounted", message)
        if not watch or self._broken:
            return False
        self._watch = WatchedBatch(self._model, self._device, read_masks=read_masks)
        self._watch.start()
        return True

    def _given_flops(self) -> Any:
        given = self._options.flops_per_batch
        return getattr(self._model, "flops_per_batch", None) if given is None else given

    def pause(self, paused: bool) -> None:
        if self._watch:
            self._watch.pause(paused)

    def abort(self) -> None:
        watch, self._watch, self._batch = self._watch, None, None
        if watch:
            watch.stop()

    def end(self) -> Count | None:
        watch, batch = self._watch, self._batch
        self.abort()
        if watch:
            try:
                self._learn(watch)
            except Exception as error:
                self._broken = True
                self._notices.once(
                    "watch", f"operators could not be counted ({describe(error)}). {_GIVE_A_COUNT}"
                )
            self._given = self._given_flops()  # a module may have set it during its first step
        elif self._given is None:
            self._cache.see_graph(self._key, self._dims, next_node_number() - self._first_node)
        return self._count if self._given is None else self._given_count(batch)

    def _learn(self, watch: WatchedBatch) -> None:
        self._parameters = list(self._model.parameters())
        trace = watch.result(replay=self._given is None)
        how = "a watched step" + (", with compiled code replayed on fake tensors" if watch.replayed else "")
        count = count_of(trace, f"operator formulas on {how}")
        if total := count.total("full"):
            self._mix = {precision: flops / total for precision, flops in count.by_precision("full").items()}
        self._needs_mix, self._last_given = False, None
        if self._given is None:
            self._count = count
            self._cache.learn(self._key, self._dims, count, watch.replay_s)
            self._report(count)

    def _report(self, count: Count) -> None:
        if count.missing:
            self._notices.once(
                "missing " + " ".join(count.missing),
                f"the FLOP count is incomplete: it lacks {'; '.join(count.missing)}. "
                "Give an operator a formula with mfu_monitor.register_flops, or pass flops_per_batch=.",
            )
        elif not count.total("full"):
            self._notices.once(
                "empty",
                f"a batch ran no matmul, convolution or attention on {self._device}, so it has no MFU. "
                + _GIVE_A_COUNT,
            )

    def _given_count(self, batch: Any) -> Count | None:
        try:
            flops = per_batch(self._given, batch)
        except Exception as error:
            self._notices.once("flops_per_batch", f"flops_per_batch gave no count ({describe(error)})")
            return None
        if self._last_given is None or self._last_given[0] != flops:
            mine = self._options.flops_per_batch is not None
            source = "flops_per_batch argument" if mine else "the module's flops_per_batch attribute"
            count = Count({(self._options.attention, False, ""): flops}, source)
            self._last_given = flops, self._spread(count)
        return self._last_given[1]

    def _spread(self, count: Count) -> Count:
        parts = {
            (attention, recomputed, precision): flops * share
            for (attention, recomputed, _), flops in count.parts.items()
            for precision, share in self._mix.items()
        }
        return dataclasses.replace(count, parts=parts)
