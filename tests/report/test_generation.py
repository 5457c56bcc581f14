"""Generation, estimates, stages and validation: in the summary's text, in a log that is read back, and on the page."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from mfu_monitor.core.mfu import rates
from mfu_monitor.report.page import render
from mfu_monitor.report.runs import read_runs
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Header, Row, Work
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.run_log import RunLogSink
from mfu_monitor.sinks.wandb.figures import run_summary
from tests.support.helpers import FIXTURES
from tests.support.run_logs import V1, header, step, steps, write

# On a device of 100 TFLOP/s and 1,000 GB/s.
TRAINS = Work(flops=4e13, peak_s=0.4, tokens=1000, seconds=1.0, wait_s=0.1, between_s=0.05)


def generation(prompts, first_s, later_tokens, decode_s, gigabytes, seconds):
    return Work(
        flops=1e13,
        peak_s=0.1,
        tokens=0,
        seconds=seconds,
        generation_s=seconds,
        generation_flops=1e13,
        generation_peak_s=0.1,
        generated_tokens=600,
        prompts=prompts,
        first_token_s=first_s,
        later_tokens=later_tokens,
        decode_s=decode_s,
        decode_bytes=gigabytes * 1e9,
        decode_peak_s=gigabytes / 1000,
    )


SHORT, LONG = generation(1, 0.2, 100, 1.5, 300, seconds=2), generation(3, 1.8, 200, 7.5, 600, seconds=10)
CYCLE = [TRAINS.plus(SHORT), *[TRAINS] * 3, TRAINS.plus(LONG), *[TRAINS] * 3]  # of 20 s
OF_A_CYCLE = {
    "mfu": (8 * 0.4 + 0.2) / 20,
    "training_mfu": 0.4,
    "generation_fraction": 12 / 20,
    "generated_tokens_per_s": 1200 / 12,
    "time_to_first_token_s": 2 / 4,
    "time_per_token_s": 9 / 300,
    "decode_gb_per_s": 900 / 9,
    "mbu": 0.1,
    "between_batches_fraction": 0.4 / 20,
    "peak_gb_per_s": 1000,
}
RL = Summary(steps=9, steady_steps=8, tokens_per_s=400, data_wait_fraction=0.04, goodput=0.9, **OF_A_CYCLE)
VALIDATION = Summary(stage="validation", steps=5, steady_steps=3, tokens_per_s=9000, mfu=0.3)


def log_of(works, summary=None, name="run.jsonl"):
    sink = RunLogSink(Path(name), WarnOnce())
    sink.note(Header(device="GPU"))
    sink.write([Row(number, rates(work), work=work) for number, work in enumerate(works)])
    if summary:
        sink.note(summary)
    sink.close()
    return Path(name)


@pytest.fixture(autouse=True)
def _no_plotly_script(monkeypatch):
    monkeypatch.setattr("mfu_monitor.report.page.get_plotlyjs", str)


def page_of(*logs):
    """Returns the page's text, and its charts by title."""
    page = render(read_runs(logs))
    found = re.findall(
        r'aria-label="([^"]*)"[^>]*></div>\s*<script type="application/json">(.*?)</script>', page
    )
    text = re.sub(r"<(script|style)\b.*?</\1>|<.*?>", " ", page, flags=re.DOTALL)
    return " ".join(text.split()), {title: json.loads(figure)["data"] for title, figure in found}


def test_the_text_of_training_that_generates():
    validation = replace(VALIDATION, missing=("my::op",), warnings=("too hot",))
    summary = replace(RL, peak_gb_per_s_source="NVML", estimated_fraction=0.25, validation=validation)
    assert str(summary).splitlines() == [
        "mfu-monitor: 8 steady steps of 9",
        "  tokens/s     400, not counting the generated ones",
        "  MFU          17.0%",
        "  MAMFU        not known: see below",
        "  data wait    4.0% of step time; other work between batches 2.0%",
        "  generation   60.0% of step time",
        "  training MFU 40.0% outside generation",
        "  generated    100 tokens/s while generating",
        "  latency      500 ms to the first token, 30 ms for each later token",
        "  MBU          10.0% (decoding moves 100 GB/s per device)",
        "  validation   9,000 tokens/s, MFU at least 30.0% (3 steady steps of 5)",
        "               not counted: my::op",
        "  goodput      90.0% of the wall time",
        "  estimated    25.0% of the FLOPs were neither seen nor derived exactly",
        "  MBU peak     1,000 GB/s; NVML",
        "  published    nothing comparable: we have no published run that generates",
        "  warning      in validation: too hot",
    ]


def test_inference_leads_with_generation_and_says_why_it_has_no_mbu():
    summary = replace(RL, stage="inference", mbu=None, peak_gb_per_s=None, peak_gb_per_s_source="a CPU")
    title, first, *_ = str(summary).splitlines()
    assert title == "mfu-monitor: inference, 8 steady steps of 9" and "100 tokens/s" in first
    assert "not known: see below (decoding moves 100 GB/s" in str(summary) and "unknown; a CPU" in str(
        summary
    )
    text, charts = page_of(log_of([SHORT, TRAINS], summary))
    assert "inference ·" in text and text.index("Generated tokens/s 100") < text.index("MFU 17.0%")
    assert not re.search("training mfu|goodput", f"{summary} {text} {charts}", re.IGNORECASE)


def test_rates_are_shown_without_a_steady_step_if_there_are_any():
    assert "none: the run ended before its first steady step" in str(Summary(steps=1))
    lines = str(Summary(steps=1, mfu=0.2, rates_note="of one step")).splitlines()
    assert lines[1:3] == ["  rates        of one step", "  MFU          20.0%"]


def test_a_killed_run_has_summed_work_over_summed_time():
    (run,) = read_runs([log_of(CYCLE)])
    assert {name: getattr(run.summary, name) for name in OF_A_CYCLE} == pytest.approx(OF_A_CYCLE)


def test_steps_that_only_generate_add_nothing_to_training():
    (run,) = read_runs([log_of([SHORT, TRAINS, LONG, TRAINS])])
    assert (run.summary.training_mfu, run.summary.generation_fraction) == pytest.approx((0.4, 12 / 14))
    assert read_runs([log_of([SHORT, LONG], name="alone")])[0].summary.training_mfu is None


def test_a_log_with_only_the_keys_is_read_as_one_batch_of_prompts_a_step():
    first = {"generation_fraction": 0.5, "time_to_first_token_s": 0.1, "time_per_token_s": 0.01, "mbu": 0.1}
    second = {"generation_fraction": 0.5, "time_to_first_token_s": 0.4, "time_per_token_s": 0.02, "mbu": 0.6}
    (run,) = read_runs([write(header(), step(0, 1, **first), step(1), step(2, 4, **second))])
    # 40 tokens in 0.4 s, and 80 in 1.6 s.
    assert (run.summary.time_per_token_s, run.summary.mbu) == pytest.approx((2 / 120, 1 / 2))


def test_a_long_run_s_lines_count_the_steps_that_do_not_generate():
    (run,) = read_runs([log_of([TRAINS] * 800 + CYCLE * 200)])  # 8 steps to a point
    assert run.curves["generation_fraction"].line.values == pytest.approx([0] * 100 + [0.6] * 200)
    assert run.curves["training_mfu"].line.values == pytest.approx(0.4)
    assert run.curves["mbu"].line.steps[0] == 800


def test_the_page_shows_generation_and_validation():
    text, charts = page_of(log_of(CYCLE, replace(RL, validation=VALIDATION)))
    for shown in (
        "Training MFU 40.0%",
        "MBU 10.0% 100 GB/s, of a peak of 1,000 GB/s",
        "Time per token 30 ms",
        "Between batches 2.0%",
        "Validation 9,000 tokens/s, MFU 30.0%",
    ):
        assert shown in text
    assert charts["Generation, of step time"][0]["y"] == pytest.approx(
        [200 / 3, 0, 0, 0, 1000 / 11, 0, 0, 0], 1e-4
    )
    assert (charts["MBU while decoding"][0]["x"], charts["MBU while decoding"][0]["y"]) == ([0, 4], [20, 8])


@pytest.mark.parametrize("logs", [[V1], [V1, FIXTURES / "run_log_v1_h100.jsonl"]])
def test_a_plain_run_s_page_has_none_of_it(logs):
    text, charts = page_of(*logs, write(header(), step(0, flops_incomplete=1.0)))
    assert not re.search("enerat|MBU|Training MFU|etween batches|Rings|Validation", f"{text} {charts}")


def test_estimated_steps_are_told_apart():
    half = Work(flops=8e13, peak_s=0.8, estimated_flops=4e13, seconds=1.0)
    text, charts = page_of(log_of([TRAINS, half, TRAINS]))
    assert "25.0% of the FLOPs were neither seen nor derived" in text and "Rings mark" in text
    assert (charts["Utilisation"][-1]["x"], charts["Utilisation"][-1]["y"]) == ([1], [80])


@pytest.mark.parametrize("end", [[], [{"type": "summary", "steps": 3}]], ids=["killed", "ended"])
def test_a_log_with_no_steady_step_has_the_rates_of_its_fastest(end):
    log = write(
        header(), step(0, 9, "warm-up"), step(1, 2, "watched"), step(2, 1, "compile", flops=1e12), *end
    )
    text, _ = page_of(log)
    assert "MFU 10.0%" in text and "no step was steady, so these are of the fastest, a watched step" in text


def test_runs_are_ranked_only_where_they_compare():
    rl, plain = log_of(CYCLE, name="rl"), write(header(), *steps(0, 3, flops=3.4e13), name="plain")
    text, _ = page_of(rl, plain)
    assert "Generation Training MFU MBU" in text and "34.0% 2.00\N{MULTIPLICATION SIGN}" in text
    text, _ = page_of(rl, log_of([TRAINS], VALIDATION, name="validation"))
    assert "different stages (training, validation)" in text and "\N{MULTIPLICATION SIGN}" not in text
    text, _ = page_of(rl, write(header(), step(0, kind="watched"), name="short"))
    assert "20.0% not steady" in text and "\N{MULTIPLICATION SIGN}" not in text


def test_the_new_texts_of_a_log_stay_text():
    hostile = "<img src=x>"
    validation = replace(VALIDATION, rates_note=hostile, warnings=(f"{hostile}!",))
    summary = replace(
        RL, stage=hostile, rates_note=hostile, peak_gb_per_s_source=hostile, validation=validation
    )
    page = render(read_runs([log_of(CYCLE, summary)]))
    assert hostile not in page and page.count("&lt;img src=x&gt;") == 5


def test_wandb_s_summary_has_what_is_known_and_no_more():
    assert run_summary(asdict(Summary(mfu=0.2)), (), "") == {"perf/mfu": 0.2, "perf/steady_steps": 0}
    summary = replace(RL, estimated_fraction=0.25, validation=replace(VALIDATION, missing=("my::op",)))
    found = run_summary(asdict(summary), (), "train/")
    assert {name: found[f"train/perf/{name}"] for name in OF_A_CYCLE} == OF_A_CYCLE
    assert (found["perf/estimated_fraction"], found["perf/validation/mfu_at_least"]) == (0.25, 0.3)
    assert "perf/mfu_at_least" not in found and "perf/stage" not in found
