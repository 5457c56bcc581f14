"""What to change to make the step faster. Each rule looks at a profiled step for one kind of waste.

To add a rule, write one function with `@rule` in the file for its subject, as docs/development/extending.md shows.
`advise` ranks the suggestions, and drops those that gain less than `MIN_GAIN`.
"""

from __future__ import annotations

from collections.abc import Iterator

from mfu_monitor.explain.advice import extra_work, host, kernels, matmuls, waits
from mfu_monitor.explain.advice.gain import Gain
from mfu_monitor.explain.advice.rules import MIN_GAIN, RULES, Context, Suggestion, rule
from mfu_monitor.schema.explanation import Advice

# The modules are imported for the rules that they register.
__all__ = ["RULES", "Context", "Suggestion", "advise", "rule"]
__all__ += ["extra_work", "host", "kernels", "matmuls", "waits"]

_NOISE = 0.04  # two runs of one step differ by about this much, so no range is narrower


def advise(step: Context) -> tuple[list[Advice], list[str]]:
    """Runs every rule. Returns the advice, with the largest gain first, and the notes."""
    advice, notes, for_later = [], [], []
    for name, function in RULES.items():
        result = function(step)
        for finding in result if isinstance(result, Iterator) else [result]:
            if isinstance(finding, str):
                notes.append(finding)
            elif finding:
                gain = finding.saved_s if isinstance(finding.saved_s, Gain) else Gain.of(finding.saved_s)
                if step.breakdown.share(gain.likely_s) >= finding.min_gain:
                    advice.append(_as_advice(name, finding, gain, step.breakdown.step.seconds))
                elif step.breakdown.share(gain.on_device_s) >= 2 * MIN_GAIN and step.host_bound:
                    for_later.append(f"Once the host keeps up: {finding.title}. {finding.evidence}")
    notes += for_later
    if len(advice) > 1:
        notes.append("Each gain is for that change alone. Gains overlap, and one limit can hide another.")
    return sorted(advice, key=lambda item: -item.saved_s), notes


def _as_advice(name: str, finding: Suggestion, gain: Gain, step_s: float) -> Advice:
    slowest_s = step_s - min(gain.least_s, gain.likely_s)
    fastest_s = step_s - max(gain.most_s, gain.likely_s)
    return Advice(
        name=name,
        title=finding.title,
        evidence=finding.evidence,
        change=finding.change,
        saved_s=gain.likely_s,
        predicted_step_time_s=step_s - gain.likely_s,
        measured=finding.measured,
        fastest_step_time_s=max(0.0, fastest_s * (1 - _NOISE)),
        slowest_step_time_s=min(step_s, slowest_s * (1 + _NOISE)),
    )
