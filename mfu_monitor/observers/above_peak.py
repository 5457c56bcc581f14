"""An MFU or MAMFU above 100% is logged as it is. This says once what is likely to be wrong."""

from __future__ import annotations

from collections.abc import Sequence

from mfu_monitor.core.protocols import Observer
from mfu_monitor.core.provenance import Provenance
from mfu_monitor.flops.count import Method
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Row


class AbovePeak(Observer):
    def __init__(self, options: Options, warn_once: WarnOnce, provenance: Provenance) -> None:
        self._options = options
        self._warn_once = warn_once
        self._provenance = provenance

    def see_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if (mfu := row.metrics.get("perf/mfu", 0)) > 1:
                cause = "the peak_tflops that was given is too low"
                if self._options.peak_tflops is None:
                    cause = "the device runs faster than the clock that its peak assumes"
                return self._explain("MFU", mfu, row.step, cause)
            if (mamfu := row.metrics.get("perf/mamfu", 0)) > 1:
                cause = "the mamf_tflops that was given is too low"
                if self._options.mamf_tflops is None:
                    cause = (
                        "the MAMF figure is below this device's best (`mfu-monitor mamf` measures it anew)"
                    )
                return self._explain("MAMFU", mamfu, row.step, cause)

    def _explain(self, label: str, value: float, step: int, causes: str) -> None:
        count = self._provenance.latest_count
        if count and count.method is Method.GIVEN:
            causes += "; flops_per_batch is too high"
        elif (
            count and self._options.attention == "full" and count.total("masked") < 0.99 * count.total("full")
        ):
            causes += '; attention="full" counts masked pairs that the kernels skip (see attention="masked")'
        self._warn_once(
            "above 100%",
            f"{label} is above 100% ({value:.0%} at step {step}) and is logged as it is. Likely causes: {causes}.",
        )
