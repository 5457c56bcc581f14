"""What one frame of the live view says."""

import random
import re

import pytest
from rich.cells import cell_len

from mfu_monitor.report.live.charts import BLOCKS, column_chart
from mfu_monitor.text import clock_time
from tests.report.live_logs import GENERATION, GPU, row, screen, status_of, steps, warning
from tests.support.helpers import FIXTURES, cli, ids, monitored, read_log, tiny_net
from tests.support.run_logs import PEAK, header

HOSTILE = "[red]a[/b]\x1b[2J\x1b]0;t\x07\x9b1m\u202e\u2028\r\nz"


def test_a_job_on_several_gpus_fits_one_screen():
    status = status_of(header(world_size=8, layout="data 8"), *steps(0, 40, **GPU), warning("data is slow"))
    text = screen(status)
    assert re.match(r" RUNNING  run +last step \d s ago\n8 x GPU, data 8\nStep 39   2 h 5 min left", text)
    assert [row(text, label)[0] for label in ("MFU", "MAMFU", "Tokens/s")] == ["20.0%", "25.0%", "1,000"]
    for expected in (
        "bf16 peak, 100 TFLOP/s",
        "model 70%  data wait 25%  between batches 5%",
        "steps 80%  validation 15%  checkpoint 5%",
        "61.5 GiB",
        "650 W   throttled: thermal   1,755 MHz   2 kWh used",
        "rank 3 is the slowest; ranks arrive 12.0% of a step apart",
        "s ago: data is slow",
    ):
        assert expected in text


def test_rates_are_summed_work_over_summed_time_of_the_steady_steps():
    recent = [*steps(20, 23, 1.0), *steps(23, 24, 5.0, kind="compile"), *steps(24, 26, 3.5)]  # 15 s
    text = screen(status_of(header(), *steps(0, 20, 0.5), *recent))
    # Now, 5 steps took 10 s. In all, 25 took 20 s. Each is 0.2 s at the peak.
    assert row(text, "MFU")[:2] == ["10.0%", "25.0%"]
    assert row(text, "Tokens/s")[:2] == ["500", "1,250"]
    assert row(text, "Step time")[:4] == ["2", "s", "800", "ms"]


def test_the_slowest_rank_is_the_one_waited_for_longest():
    often = steps(0, 8, straggler_spread=0.01, slowest_rank=1)
    long = steps(8, 9, straggler_spread=0.5, slowest_rank=6)
    last = steps(9, 10, straggler_spread=0.02, slowest_rank=2)
    text = screen(status_of(header(), *often, *long, *last))
    assert "rank 6 is the slowest; ranks arrive 6.0%" in text


def test_without_a_steady_step_the_fastest_is_shown_and_the_screen_says_so():
    text = screen(status_of(header(), *steps(0, 1, 2.0, kind="warm-up"), *steps(1, 2, 8.0, kind="watched")))
    assert row(text, "MFU")[0] == "10.0%" and "Step 1 (watched)" in text and "may be too low" in text


@pytest.mark.parametrize(
    ("flag", "in_summary", "marked", "why"),
    [
        ("flops_incomplete", {"missing": ["an op"]}, "≥20.0%", "lower bound"),
        ("flops_estimated", {"estimated_fraction": 0.5}, "~20.0%", "estimate"),
        ("flops_contradicted", {"hardware_check": "count too high"}, "20.0%?", "contradict"),
    ],
)
def test_a_figure_says_how_far_it_can_be_trusted(flag, in_summary, marked, why):
    log = [header(), *steps(0, 5, **{flag: 1}), *steps(5, 40)]
    text = screen(status_of(*log))
    assert row(text, "MFU")[:2] == ["20.0%", marked] and why in text
    assert row(text, "Tokens/s")[:2] == ["1,000", "1,000"]
    summary = {"type": "summary", "steady_steps": 40, "mfu": 0.2, **in_summary}
    assert row(screen(status_of(*log, summary)), "MFU")[1] == marked


def test_a_run_without_tokens_or_a_peak_shows_what_it_has():
    no_peak = header(peaks=[PEAK | {"theoretical_tflops": None}])
    text = screen(status_of(no_peak, *steps(0, 5, without=("mfu", "tokens_per_s", "total_tokens"))))
    assert " ".join(row(text, "MFU")) == "- - not known: no bf16 peak"
    assert (row(text, "TFLOP/s")[0], row(text, "Samples/s")[0]) == ("20", "10") and "okens" not in text


def test_inference_leads_with_generation():
    text = screen(status_of(header(stage="inference"), *steps(0, 5, **GENERATION)))
    assert (row(text, "Generated tokens/s")[0], row(text, "MBU")[0]) == ("400", "30.0%")
    assert text.index("MBU") < text.index("MFU") and "generation 50%" in text
    assert "100 ms to the first token   20 ms a token" in text


def test_a_training_that_generates_shows_its_mfu_outside_generation():
    text = screen(status_of(header(), *steps(0, 5, training_mfu=0.3, **GENERATION, **GPU), warning("late")))
    assert row(text, "Training MFU")[0] == "30.0%" and text.index("MFU") < text.index("MBU")
    assert "rank 3" in text and "late" in text


def test_a_chart_starts_at_zero_and_marks_what_is_not_steady():
    assert column_chart([7, 3, float("nan"), 1], 4, 1, BLOCKS) == ["▇▃·▁"]
    assert column_chart([14, 7], 4, 2, BLOCKS) == ["▆▆  ", "██▇▇"]
    text = screen(status_of(header(), *steps(0, 10), *steps(10, 20, 7.0)), height=10)
    assert row(text, "MFU")[2:] == ["▇" * 10 + "▁" * 10, "20.0%"]


def test_the_newest_warnings_are_shown_and_the_others_counted():
    log = [header(), *steps(0, 5, **GPU), *(warning(f"number {n}.") for n in range(100))]
    text = screen(status_of(*log))
    shown = re.findall(r"number (\d+)", text)
    assert shown[:2] == ["99", "98"] and f"the newest {len(shown)} of 100" in text
    assert "number 99" in screen(status_of(*log), 60, 10)


def test_names_stay_text_and_every_size_is_kept_to():
    odd = HOSTILE + "日本語" * 500
    peaks = [PEAK | {"dtype": odd}]
    log = header(device=odd, layout=odd, peaks=peaks), *steps(0, 9, kind=odd, **GPU), warning(odd)
    status, rng = status_of(*log), random.Random(0)
    assert "[red]a[/b]?[2J?]0;t??1m????z" in screen(status)
    for width, height in [(1, 1), (80, 24), *((rng.randint(2, 200), rng.randint(2, 60)) for _ in range(25))]:
        lines = screen(status, width, height).split("\n")
        assert len(lines) <= height and max(map(cell_len, lines)) <= width
        assert "".join(lines).isprintable() and (width < 20 or "RUNNING" in lines[0])


def test_extreme_figures_break_nothing():
    huge = dict.fromkeys(GPU, 1e39) | {"goodput": -1e39}
    zero = steps(3, 4)[0] | {"perf/step_time_s": 0, "time": 1e39}
    text = screen(status_of(header(), *steps(0, 3, **huge), zero, warning("w") | {"time": 1e300}))
    assert row(text, "MFU")[0] == "20.0%"
    assert row(screen(status_of(header(), zero)), "MFU")[0] == "-"


@pytest.mark.parametrize("name", ["run_log_v1.jsonl", "run_log_v1_h100.jsonl"])
def test_a_log_of_the_first_release_ends_with_its_summary(capsys, name):
    status, out, _ = cli(capsys, "watch", FIXTURES / name)
    summary = read_log(FIXTURES / name)[-1]
    assert status == 0 and out.startswith(" ENDED ") and "whole run" in out
    assert row(out, "MFU")[1] == f"{summary['mfu']:.1%}"


def test_a_real_runs_log_is_shown_with_the_monitors_own_figures(capsys):
    net = tiny_net()
    _, summary = monitored(net, [ids()] * 8, lambda batch: net(batch).sum().backward(), run_log="run.jsonl")
    out = cli(capsys, "watch", ".", "--once")[1]
    assert row(out, "Tokens/s")[:2] == [f"{summary.tokens_per_s:,.0f}"] * 2 and "256 tokens" in out


def test_a_wait_is_told_in_its_two_largest_units():
    waits = [clock_time(seconds) for seconds in (0.2, 59.7, 3725, 90_000)]
    assert waits == ["0 s", "1 min 0 s", "1 h 2 min", "1 d 1 h"]
