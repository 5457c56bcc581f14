"""Corrects what one rank measures of a batch, so that the ranks' figures can be added up.

Under tensor, context or pipeline parallelism several ranks work on one batch. Each must report only its share of the
FLOPs, and the tokens of the whole batch. This also notes how far the rank has come, which failures.py needs.
"""

from __future__ import annotations

import dataclasses
from math import ceil, isnan, nan
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from mfu_monitor.core.protocols import Batch, Observer
from mfu_monitor.distributed.exchange import ONE_DEVICE_ONLY
from mfu_monitor.distributed.hooks import QuietHook, hookable
from mfu_monitor.distributed.layout import Layout, find_layout, meshes_of
from mfu_monitor.flops.count import Count, Method
from mfu_monitor.flops.watching.sharding import TensorGroup
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import Position
from mfu_monitor.torch_compat.distributed import collectives_issued, get_world_size, replica_ranks


class RankState(Observer):
    """`layout` is None if it could not be found. The ranks' work is then not added up."""

    def __init__(
        self,
        model: nn.Module,
        wrapper: nn.Module,
        device: torch.device,
        options: Options,
        warn_once: WarnOnce,
    ) -> None:
        self._options = options
        self._warn_once = warn_once
        self._device = device
        self._position = Position()  # of the latest batch
        self.layout: Layout | None = None
        self.tensor_group = TensorGroup()
        self._handles = []
        self._embedded_ids = 0  # in the batch's largest embedding lookup
        self._has_whole_sequences = True
        self._share_key: tuple[Count, bool] | None = None  # what `_cached_share` was worked out from
        self._cached_share: Count | None = None
        world_size = get_world_size()
        try:
            self.layout = layout = find_layout(wrapper, options.parallelism, world_size)
        except ours() as error:
            reason = str(error) if isinstance(error, ValueError) else describe(error)
            advice = 'Pass parallelism= a DeviceMesh or group sizes, such as {"data": 4, "pipeline": 2}.'
            warn_once("ranks", f"the ranks' work is not added up ({reason}). {ONE_DEVICE_ONLY} {advice}")
            return
        if layout.tensor > 1 and meshes_of(wrapper):  # without DTensors, all work is taken to be split
            self.tensor_group = _tensor_group(wrapper, layout.tensor)
        if layout.context > 1:
            self._has_whole_sequences = False  # until an embedding shows otherwise
            embeddings = (part for part in hookable(model) if isinstance(part, nn.Embedding))
            self._handles = [e.register_forward_pre_hook(QuietHook(self._see_ids)) for e in embeddings]

    def _see_ids(self, module: nn.Module, args: Any) -> None:
        self._embedded_ids = max(self._embedded_ids, args[0].numel())

    def collectives(self) -> int:
        """Counts the collectives that this rank has issued, in all its groups."""
        if self.layout is None or self.layout.pipeline > 1:  # gloo's count includes the stages' sends
            return 0
        _, in_any_group = collectives_issued(self._device)
        return in_any_group

    def start_batch(self, batch: Batch) -> None:
        self._position = Position(self.collectives(), self._position.batches + 1, self._position.errors)
        self._embedded_ids = 0

    def abandon_batch(self, batch: Batch) -> None:
        if batch.failed:
            batch.position = self._position = replace(self._position, errors=self._position.errors + 1)

    def end_batch(self, batch: Batch) -> None:
        batch.position = self._position
        batch.token_scale = self._token_scale(batch.tokens)
        batch.count = self._share(batch.count)

    def _token_scale(self, tokens: float) -> float:
        """Returns the factor from the tokens in this rank's batch to those of its replica."""
        if self.layout is None or self.layout.context == 1 or self._options.tokens_per_batch is not None:
            return 1.0
        # Sequences are cut either by the data loader or inside the step. What was embedded tells which.
        context = self.layout.context
        self._has_whole_sequences = 0 < self._embedded_ids < 0.75 * tokens
        if self._embedded_ids:
            return 1.0 if self._has_whole_sequences else context
        if not isnan(tokens) and self.layout.pipeline == 1:
            message = (
                "tokens are left out: no embedding shows whether a batch holds whole sequences or parts."
            )
            self._warn_once("context", f"{message} Pass tokens_per_batch= those of the whole micro-batch.")
        return nan

    def _share(self, count: Count | None) -> Count | None:
        """Returns this rank's part of a count, so that the ranks' parts add up to the job's FLOPs."""
        if count is None or self.layout is None or self.layout.ranks_per_replica == 1:
            return count
        key = count, self._has_whole_sequences
        if key != self._share_key:
            self._share_key = key
            self._cached_share = self._divide(count, self.layout)
        return self._cached_share

    def _divide(self, count: Count, layout: Layout) -> Count | None:
        if count.method is Method.OPERATORS:  # what this rank ran
            causal = count.total("masked") < 0.999 * count.total("full")
            if layout.context > 1 and causal and self._options.attention == "full":
                message = "a ring attention that skips masked blocks leaves them out of the full count too."
                self._warn_once("ring", f'{message} attention="masked" does not depend on that.')
            return count
        formula_fits = count.method is Method.FORMULA and layout.pipeline == 1 and self._has_whole_sequences
        if formula_fits or count.method is Method.GIVEN:
            parts = {part: flops / layout.ranks_per_replica for part, flops in count.parts.items()}
            return dataclasses.replace(count, parts=parts)
        message = f"FLOPs are left out: {count.source} cannot tell one rank's share under {layout}."
        self._warn_once("share", f"{message} Pass flops_per_batch= those of the whole micro-batch.")
        return None

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _tensor_group(model: nn.Module, ranks: int) -> TensorGroup:
    """Sorts the model's matrices, by their shapes on one rank, into those that are split and those that are not."""
    whole, split = set(), set()
    sharded_by_fsdp = any(map(replica_ranks, model.modules()))
    for weight in (p for p in model.parameters() if p.ndim == 2):
        shape = list(weight.shape)
        placements = getattr(weight, "placements", ())
        # The tensor dimension is a mesh's last. FSDP's comes before it, and has the first Shard.
        shards = [placement for placement in placements if not placement.is_replicate()]
        if len(shards) > (1 if sharded_by_fsdp else 0):
            dim = shards[-1].dim
            shape[dim] = ceil(shape[dim] / ranks)
            split.add(tuple(sorted(shape)))
        else:
            whole.add(tuple(sorted(shape)))
    return TensorGroup(ranks, frozenset(whole), frozenset(split))
