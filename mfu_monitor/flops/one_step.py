"""`count_flops`: one training step's FLOPs, outside any trainer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.flops import thop_fvcore
from mfu_monitor.flops.count import Count, Entry, Gap, GapKind, Method, Trace, count_of
from mfu_monitor.flops.estimator import methods_for, missing_message
from mfu_monitor.flops.from_config import ConfigCounter
from mfu_monitor.flops.watching.isolation import isolated
from mfu_monitor.flops.watching.objects import map_leaves, tensors_within
from mfu_monitor.flops.watching.step import SOURCE, WatchedBatch
from mfu_monitor.options import CONVENTIONS, ESTIMATORS, THOP_FVCORE, check_choice
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe, warn
from mfu_monitor.schema.records import BACKWARD, FORWARD, RECOMPUTE
from mfu_monitor.text import table
from mfu_monitor.torch_compat.autograd import on_backward
from mfu_monitor.torch_compat.dynamo import uncompiled, uncompiled_name
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.torch_compat.state import scratch_copy


@dataclass(frozen=True, kw_only=True)
class FlopCount:
    """Model FLOPs at 2 per multiply-add. `total` and the breakdowns leave recomputation out."""

    total: int
    forward: int
    backward: int
    recomputed: int
    attention: str
    by_attention: dict[str, int]
    by_operator: dict[str, int]
    by_module: dict[str, int]  # each with its submodules; "" is the model
    by_dtype: dict[str, int]
    source: str
    missing: tuple[str, ...]
    approximate: bool = False  # by thop or fvcore, which cannot tell all that they miss

    @property
    def complete(self) -> bool:
        return not self.missing and not self.approximate

    def __int__(self) -> int:
        return self.total

    def __str__(self) -> str:
        rows = [("forward", self.forward), ("backward", self.backward), *self.by_operator.items()]
        rows += [
            (f"in {name}", flops) for name, flops in self.by_module.items() if name and name.count(".") < 2
        ]
        if self.recomputed:
            rows.append(("recomputed, not in the total", self.recomputed))
        cells = [(label, f"{flops:,}", f"{flops / (self.total or 1):.1%}") for label, flops in rows]
        heading = f"{self.total:,} FLOPs ({self.attention} attention; {self.source})"
        gaps = [f"  not counted: {gap}" for gap in self.missing]
        return "\n".join([heading, *table(cells, indent="  "), *gaps])


class _CounterError(Exception):
    """The estimator failed, not the user's step."""


def count_flops(
    model: nn.Module,
    batch: Any = None,
    *,
    step: Callable[[Any], Any] | None = None,
    backward: bool = True,
    estimator: str = "auto",
    attention: str = "full",
) -> FlopCount:
    """Run one step and count it. Gradients, buffers, attributes and random state are left as they were.

    Args:
        batch: A mapping is passed as `model(**batch)`, a tuple or list as `model(*batch)`, and anything else
            as `model(batch)`. A LightningModule gets `training_step(batch, 0)`.
        step: Called as `step(batch)` instead. It returns the loss, or runs backward itself.
        backward: False counts the forward pass alone.
        estimator, attention: As for `MFUCallback`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy modules: run it once first, so that they have their shapes")
    check_choice("estimator", estimator, ESTIMATORS)
    check_choice("attention", attention, CONVENTIONS)
    run = partial(_run, step or partial(_call, model), batch, backward)
    failures = []
    for method in methods_for(estimator):
        try:
            if method == "formula":
                trace, source = _by_formula(model, batch)
            else:
                trace, source = _by_running(model, run, method)
        except _CounterError as error:
            failures.append(f'estimator="{method}" could not count FLOPs ({error})')
            continue
        if attention == "masked" and not trace.masks_read:
            trace.gaps.add(Gap(GapKind.OTHER, "the attention mask, so all pairs are counted"))
        for message in failures:
            warn(message)
        count = count_of(trace, source, Method(method))
        if count.missing:
            warn(missing_message(count))
        return _report([e for e in trace.entries if backward or e.phase == FORWARD], count, attention)
    raise ValueError("; ".join(failures))


def _call(model: Any, batch: Any) -> Any:
    if hasattr(model, "training_step"):
        return model.training_step(batch, 0)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if type(batch) in (tuple, list) else model(batch)


def _run(step: Callable[[Any], Any], batch: Any, backward: bool) -> None:
    accumulated: list[bool] = []
    with Patches() as patches:
        on_backward(patches, lambda started: accumulated.append(started.accumulates))
        output = step(map_leaves(batch, torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad)))
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    roots = [t for t in tensors_within(output if loss is None else loss) if t.requires_grad]
    if backward and roots and not any(accumulated):
        torch.autograd.backward(roots, [torch.ones_like(t) for t in roots])


def _by_running(model: nn.Module, run: Callable[[], None], method: str) -> tuple[Trace, str]:
    probe: thop_fvcore.ThopFvcoreBatch | WatchedBatch
    if method in THOP_FVCORE:
        probe = thop_fvcore.ThopFvcoreBatch(model, method)
        source = thop_fvcore.source(method)
    else:
        names = {id(module): uncompiled_name(name) for name, module in model.named_modules()}
        probe = WatchedBatch(model, None, module_names=names)
        source = SOURCE
    with uncompiled(), isolated([model], scratch_copy):
        try:
            probe.start()
            run()
        finally:
            probe.stop()
    try:
        return probe.result(), source
    except ours() as error:
        raise _CounterError(describe(error)) from error


def _by_formula(model: nn.Module, batch: Any) -> tuple[Trace, str]:
    try:
        count = ConfigCounter(model).count(batches.info_of(batch).token_shapes)
    except ValueError as error:
        raise _CounterError(str(error)) from error
    full = count.total("full")
    shares = ((FORWARD, 1 / 3), (BACKWARD, 2 / 3))
    entries = [
        Entry("formula", phase, "", full * share, count.total("masked") / full) for phase, share in shares
    ]
    return Trace(entries, {Gap(GapKind.OTHER, text) for text in count.missing}), count.source


def _report(entries: list[Entry], count: Count, attention: str) -> FlopCount:
    counted = [entry for entry in entries if entry.phase != RECOMPUTE]

    def grouped(keys: Callable[[Entry], list[str]], among: list[Entry] = counted) -> dict[str, int]:
        sums: Counter[str] = Counter()
        for entry in among:
            for key in keys(entry):
                sums[key] += round(entry.under(attention))
        return dict(sums)

    def enclosing_modules(entry: Entry) -> list[str]:
        path = entry.module.split(".") if entry.module else []
        return [".".join(path[:depth]) for depth in range(len(path) + 1)]

    phases = grouped(lambda entry: [entry.phase], entries)
    conventions = CONVENTIONS if count.masks_read else (attention,)
    return FlopCount(
        total=phases.get(FORWARD, 0) + phases.get(BACKWARD, 0),
        forward=phases.get(FORWARD, 0),
        backward=phases.get(BACKWARD, 0),
        recomputed=phases.get(RECOMPUTE, 0),
        attention=attention,
        by_attention={name: sum(round(entry.under(name)) for entry in counted) for name in conventions},
        by_operator=grouped(lambda entry: [entry.operator]),
        by_module=grouped(enclosing_modules),
        by_dtype=grouped(lambda entry: [entry.precision] if entry.precision else []),
        source=count.source,
        missing=count.missing,
        approximate=count.method in (Method.THOP, Method.FVCORE),
    )
