"""What to change. Advice needs evidence in the profile, and a gain well above the noise."""

from __future__ import annotations

from collections.abc import Iterator

from mfu_monitor.explain import retiming
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import ATTENTION, COMMUNICATION, DATA, MATMUL, OTHER, Profile
from mfu_monitor.explain.waterfall import HOST, Account
from mfu_monitor.schema.explanation import Advice
from mfu_monitor.schema.records import OPTIMIZER, RECOMPUTE
from mfu_monitor.text import duration, percent

# Shares of the step. A good run has some of each: gaps between kernels, the last bucket's all-reduce, norms.
MIN_GAIN = 0.05
_IDLE, _CPU_IDLE, _COMMUNICATION, _PADDING, _UNFUSED, _SOME_UNFUSED = 0.15, 0.35, 0.1, 0.1, 0.6, 0.25
_MIN_WAIT_S = 0.001  # a trainer's own work between two batches takes nearly this
_MIN_SPEEDUP = 1.2  # of a re-timed shape
_FULL_MEMORY = 0.75
_HAS_FUSED = {"Adam", "AdamW", "SGD"}


class Adviser:
    """Each rule yields advice, or a note where it sees a cost but no gain that it can stand behind."""

    def __init__(self, account: Account, profile: Profile, capture: Capture) -> None:
        self._account, self._profile, self._capture = account, profile, capture
        self._recording = capture.recording
        self._host_bound = self._share(HOST) >= (_CPU_IDLE if self._recording.on_cpu else _IDLE)

    def advise(self) -> tuple[list[Advice], list[str]]:
        rules = (
            self._data,
            self._host,
            self._alignment,
            self._precision,
            self._attention,
            self._recomputation,
            self._optimizer,
            self._communication,
            self._padding,
            self._fusion,
        )
        found = [item for rule in rules for item in rule()]
        advice = [a for a in found if isinstance(a, Advice) and self._account.share(a.saved_s) >= MIN_GAIN]
        notes = [item for item in found if isinstance(item, str)]
        if self._host_bound and not self._profile.syncs and not self._recording.on_cpu:
            # The host never waits for the device, so faster kernels would only leave it idle for longer.
            later = [a for a in advice if a.name in ("alignment", "precision", "padding")]
            advice = [a for a in advice if a not in later]
            notes += [f"Once the host keeps up: {a.title}. {a.evidence}" for a in later]
        if len(advice) > 1:
            notes.append("Each gain is for that change alone. Gains overlap, and one limit can hide another.")
        return sorted(advice, key=lambda a: -a.saved_s), notes

    def _spent(self, part: str) -> float:
        return self._account.spent.get(part, 0.0)

    def _share(self, part: str) -> float:
        return self._account.share(self._spent(part))

    def _cost(self, seconds: float) -> str:
        return f"{duration(seconds)} a step ({percent(self._account.share(seconds))})"

    def _advice(
        self, name: str, title: str, evidence: str, change: str, saved_s: float, *, measured: bool = False
    ) -> Advice:
        return Advice(
            name=name,
            title=title,
            evidence=evidence,
            change=change,
            saved_s=saved_s,
            predicted_step_time_s=self._account.step.seconds - saved_s,
            measured=measured,
        )

    def _data(self) -> Iterator[Advice]:
        waited, host_s = self._spent(DATA), self._capture.host_s
        if waited >= _MIN_WAIT_S and self._share(DATA) >= MIN_GAIN:
            # With batches at hand the host gets ahead, if it is the faster, and the gaps within a step close too.
            rest = self._account.step.seconds - waited
            gaps = 0.0
            if host_s is not None and not self._recording.on_cpu:
                gaps = min(self._spent(HOST), max(0.0, rest - host_s - self._profile.between_batches_s))
            yield self._advice(
                "data",
                "Load batches ahead of the step",
                f"The device waits {self._cost(waited)} between one batch and the next, for the loader or for "
                "whatever else the loop does there.",
                "DataLoader(..., num_workers=8, pin_memory=True, persistent_workers=True)",
                waited + gaps,
                measured=True,
            )

    def _host(self) -> Iterator[Advice]:
        if not self._host_bound:
            return
        profile, idle = self._profile, self._spent(HOST)
        title = "Give each launch more work"
        evidence = f"The device is idle for {self._cost(idle)} while the host launches {profile.launches:,.0f} kernels."
        change = 'a larger batch (mfu-monitor batch-size), or torch.compile(model, mode="reduce-overhead")'
        if self._recording.on_cpu:
            title, change = "Give each operator more work", "a larger batch, or torch.compile(model)"
            evidence = f"{self._cost(idle)} goes to Python and to calling operators, and not to their work."
        elif profile.graphed_s > profile.seconds() / 2:
            title, change = "Do less on the host", "move logging and other Python work out of the step"
        if profile.syncs:
            waits = ", ".join(f"{name} ({calls:.3g} a step)" for name, calls in sorted(profile.syncs.items()))
            evidence += f" The host cannot run ahead, since it waits for the device in {waits}."
            change = f"no .item() or .cpu() in the step, and pinned, non_blocking copies; then {change}"
        yield self._advice("host", title, evidence, change, idle)

    def _retimed(self, changes: list[retiming.Change]) -> tuple[float, float]:
        """The step's time in these products, and their speed-up. The timed ones speak for the lighter rest."""
        before = after = 0.0
        for change in changes:
            if (timed := self._capture.retimings.get(change.key)) and timed[0] > 0:
                before += change.seconds
                after += change.seconds * timed[1] / timed[0]
        return sum(
            change.seconds for change in changes
        ) * self._account.scale, before / after if after else 0.0

    def _alignment(self) -> Iterator[Advice | str]:
        for size, changes in retiming.alignments(self._profile).items():
            spent, speedup = self._retimed(changes)
            better = retiming.aligned(size)
            seen = f"Matmuls with a side of {size}, such as {changes[0].before}, take {self._cost(spent)}."
            if speedup >= _MIN_SPEEDUP:
                yield self._advice(
                    "alignment",
                    f"Pad the size {size} to {better}",
                    f"{seen} Re-timed at {better}, they run {speedup:.1f} times as fast.",
                    f"vocab_size={better}, or whichever width or length is {size}",
                    spent * (1 - 1 / speedup),
                    measured=True,
                )
            elif not speedup:
                yield f"{seen} They may be faster at {better}, but there was no memory or time to try."

    def _precision(self) -> Iterator[Advice | str]:
        fixes = {
            "fp32": (
                "Turn on TF32",
                'torch.set_float32_matmul_precision("high"); bf16 autocast goes further',
            ),
            "tf32": (
                "Train in bf16",
                'Trainer(precision="bf16-mixed"), or torch.autocast("cuda", torch.bfloat16)',
            ),
        }
        for precision, changes in retiming.precisions(self._profile, self._recording).items():
            spent, speedup = self._retimed(changes)
            faster, (title, change) = retiming.FASTER_PRECISION[precision], fixes[precision]
            seen = f"{precision} matmuls take {self._cost(spent)}."
            if speedup >= _MIN_SPEEDUP:
                evidence = f"{seen} Re-timed in {faster}, which keeps fewer bits, they run {speedup:.1f} times as fast."
                yield self._advice(
                    "precision", title, evidence, change, spent * (1 - 1 / speedup), measured=True
                )
            elif not speedup:
                yield f"{seen} They may be faster in {faster}, but there was no memory or time to try."

    def _attention(self) -> Iterator[Advice | str]:
        fusions = retiming.fusions(self._profile, self._recording)
        if not fusions:
            return
        timed = [(f, self._capture.retimings[f.key]) for f in fusions if f.key in self._capture.retimings]
        heaviest, scale = fusions[0], self._account.scale
        seen = (
            f"Attention writes out its {heaviest.scores.queries} x {heaviest.scores.keys} scores, which takes "
            f"{self._cost(scale * sum(f.seconds for f in fusions))}."
        )
        before, after = sum(f.seconds for f, _ in timed), sum(f.passes * fused for f, (_, fused) in timed)
        if not timed:
            yield f"{seen} A fused kernel may be faster, but it could not be tried."
        elif before >= _MIN_SPEEDUP * after > 0:
            yield self._advice(
                "attention",
                "Use fused attention",
                f"{seen} Re-timed as one kernel, it runs {before / after:.1f} times as fast.",
                f"F.scaled_dot_product_attention(q, k, v{', is_causal=True' * heaviest.causal}), or "
                'attn_implementation="sdpa"; if you call it already, its mask or dtype forces the math back end',
                scale * (before - after),
                measured=True,
            )

    def _recomputation(self) -> Iterator[Advice | str]:
        spent = self._spent(RECOMPUTE)
        if self._account.share(spent) < MIN_GAIN:
            return
        peak, total = self._recording.peak_memory_bytes, self._recording.memory_bytes
        seen = f"Running the forward pass again takes {self._cost(spent)}"
        if peak and total:
            seen += f", and memory peaks at {peak / 2**30:.1f} of {total / 2**30:.1f} GiB"
            if peak > _FULL_MEMORY * total:
                yield f"{seen}, so there is little room to checkpoint less."
                return
        yield self._advice(
            "recompute",
            "Turn off activation checkpointing, for as many layers as memory allows",
            f"{seen}.",
            "block(x) in place of checkpoint(block, x), or model.gradient_checkpointing_disable()",
            spent,
        )

    def _optimizer(self) -> Iterator[Advice]:
        names = [activity.name for activity in self._profile.usage if activity.part == OPTIMIZER]
        plain = [name for name in self._profile.optimizers if name in _HAS_FUSED]
        if plain and not any("fused" in name.lower() for name in names):
            spent = self._spent(OPTIMIZER)
            yield self._advice(
                "optimizer",
                "Use the fused optimizer",
                f"{plain[0]} takes {self._cost(spent)}, in several passes over the weights. One pass is taken "
                "to save half.",
                f"torch.optim.{plain[0]}(..., fused=True)",
                spent / 2,
            )

    def _communication(self) -> Iterator[Advice]:
        if self._share(COMMUNICATION) >= _COMMUNICATION:
            spent = self._spent(COMMUNICATION)
            yield self._advice(
                "communication",
                "Communicate less often, or behind more work",
                f"Collectives run for {self._cost(spent)} with no computation beside them. That includes waiting "
                "for a slower rank, and is the most that can be gained.",
                "a larger batch on each device, accumulation under no_sync(), or gradients reduced in bf16",
                spent,
            )

    def _padding(self) -> Iterator[Advice]:
        step = self._account.step
        if step.tokens > 0 and (padding := 1 - step.real_tokens / step.tokens) >= _PADDING:
            yield self._advice(
                "padding",
                "Pack sequences, or batch them by length",
                f"{percent(padding)} of the tokens are padding, which costs as much as text.",
                "a sampler that groups by length, padding to the batch's longest only, or packing",
                padding * sum(map(self._spent, (MATMUL, ATTENTION, OTHER, RECOMPUTE))),
            )

    def _fusion(self) -> Iterator[Advice | str]:
        if self._profile.compiled or self._share(OTHER) < _SOME_UNFUSED:
            return
        seen = f"Elementwise, norm and loss kernels take {self._cost(self._spent(OTHER))}."
        if self._share(OTHER) < _UNFUSED:
            yield f"{seen} That is usual in eager mode. torch.compile fuses them; its gain is not measured here."
        else:
            evidence = f"{seen} Fusing them is taken to save a third."
            yield self._advice(
                "compile", "Compile the model", evidence, "torch.compile(model)", self._spent(OTHER) / 3
            )
