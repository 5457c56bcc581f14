"""What reaches the sinks."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mfu_monitor import MFUCallback, Monitor, MonitorWarning
from mfu_monitor.core.mfu import rates
from mfu_monitor.core.rows import join
from mfu_monitor.schema.metrics import METRICS
from mfu_monitor.schema.records import Row, Work
from tests.support.helpers import PEAKS, Tiny, fit, ids, read_log, tiny_net


def test_every_logged_key_is_in_the_table_of_metrics():
    batch = {"input_ids": ids(), "attention_mask": ids() > 5}
    rows = fit(MFUCallback(**PEAKS), Tiny(), [batch] * 5)
    logged = {key for _, row in rows.rows for key in row if key.startswith("perf/")}
    assert len(logged) > 20 and logged <= METRICS.keys()


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.floats(1e9, 1e15), st.floats(1e-3, 10), st.floats(0, 1)), min_size=1, max_size=6)
)
def test_joined_rows_have_summed_work_over_summed_time(steps):
    joined = None
    for step, (flops, seconds, ofu) in enumerate(steps):
        work = Work(flops=flops, peak_s=flops / 1e15, seconds=seconds)
        row = Row(step, rates(work) | {"perf/ofu": ofu}, work=work)
        joined = join(joined, row) if joined else row
    seconds = math.fsum(seconds for _, seconds, _ in steps)
    assert joined.metrics["perf/mfu"] == pytest.approx(sum(flops for flops, _, _ in steps) / seconds / 1e15)
    assert joined.metrics["perf/step_time_s"] == pytest.approx(seconds / len(steps))
    assert joined.metrics["perf/ofu"] == pytest.approx(sum(s * ofu for _, s, ofu in steps) / seconds)


def test_a_warning_is_in_the_run_log_before_its_step_has_ended():
    model, sizes = tiny_net(), iter([32, 32, 32])
    with Monitor(model, run_log="run.jsonl", tokens_per_batch=lambda _: next(sizes), **PEAKS) as monitor:
        for _ in range(3):
            with monitor.step(ids()):
                model(ids())
        monitor.summary()
        with pytest.warns(MonitorWarning, match="tokens_per_batch"), monitor.step(ids()):
            last = read_log("run.jsonl")[-1]
    assert last["type"] == "warning" and "tokens_per_batch gave no count" in last["message"]


@pytest.mark.parametrize(("every", "steps_shown"), [(1, [5]), (4, [4, 5])])
def test_the_progress_bar_ends_on_the_last_row_that_the_loggers_got(clock, every, steps_shown):
    seconds = iter(range(1, 7))
    module = Tiny(lambda: clock.advance(next(seconds) / 100))
    rows = fit(MFUCallback(log_every_n_steps=every, **PEAKS), module, [ids()] * 6)
    expected = 32 * len(steps_shown) / sum((step + 1) / 100 for step in steps_shown)
    assert rows.values("perf/tokens_per_s")[-1] == pytest.approx(expected)
    assert module.trainer.progress_bar_metrics["tokens/s"] == pytest.approx(expected)
