"""The page: what it holds, how it is written, and that a browser draws it."""

import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mfu_monitor.report.page import MAX_RUNS
from mfu_monitor.schema.batch_sizes import Trial
from mfu_monitor.tuning.batch_size.search import BatchSizeResult
from tests.support.helpers import cli, python
from tests.support.run_logs import PEAK, V1, explain, header, step, steps, write

MARKUP = "<b>x</b>&amp;%{y}"
HOSTILE = f'</script><!--<img src=x onerror="alert(1)">{MARKUP}{{{{7*7}}}}'
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def search():
    ran = [
        Trial(batch_size=size, samples_per_s=rate, peak_memory_gib=size / 2)
        for size, rate in ((4, 10), (8, 16))
    ]
    trials = (*ran, Trial(batch_size=16, status="out of memory"))
    result = BatchSizeResult(
        batch_size=8, largest_fit=8, smallest_at_95_percent=8, stopped_by="memory", seconds=1.0, trials=trials
    )
    return {"type": "batch_size", **dataclasses.asdict(result)}


def hostile_log():
    peaks = [PEAK | {"dtype": HOSTILE, "theoretical_source": HOSTILE}]
    summary = {
        "type": "summary",
        "steps": 3,
        "steady_steps": 2,
        "mfu": 0.2,
        "peaks": peaks,
        "device": HOSTILE,
    }
    summary |= {
        "warnings": [HOSTILE],
        "missing": [HOSTILE],
        "left_out": {HOSTILE: 1},
        "flops_source": HOSTILE,
        "ofu": 0.2,
        "hardware_check": HOSTILE,
    }
    start = header(device=HOSTILE, started=HOSTILE, environment={HOSTILE: HOSTILE})
    records = start, search(), step(0, kind=HOSTILE), *steps(1, 3), explain(HOSTILE, MARKUP), summary
    return write(*records, name="<i>run&lt;%{y}.jsonl")


def page_of(capsys, *logs):
    assert cli(capsys, "report", *logs, "--output", "out/page.html") == (
        0,
        "The report is in out/page.html\n",
        "",
    )
    return Path("out/page.html").read_text(encoding="utf-8")


def markup_of(page):
    return re.sub(r"<script\b.*?</script>", "", page, flags=re.DOTALL)


def charts_of(page):
    found = re.findall(
        r'aria-label="([^"]*)"[^>]*></div>\s*<script type="application/json">(.*?)</script>', page
    )
    return {title: json.loads(figure) for title, figure in found}


def test_one_run_has_its_numbers_sources_waterfall_advice_and_curves(capsys):
    page = page_of(capsys, write(header(), search(), *steps(0, 4, power_w=600.0), explain("Add workers")))
    for text in (
        "20.0%",
        "of the bf16 peak, 100 TFLOP/s",
        "a datasheet",
        "Add workers",
        "1.67 times as fast",
        "<code>mfu-monitor tune train.py ARGS</code>",
        "25.0% of",
    ):
        assert text in markup_of(page)
    charts = charts_of(page)
    bars = charts["Where the MFU goes"]["data"][0]
    assert (bars["base"], bars["x"]) == (pytest.approx([0, 70, 20, 0]), pytest.approx([100, 30, 50, 20]))
    assert charts["Utilisation"]["data"][0]["y"] == [20] * 4 and charts["Power"]["data"][0]["y"] == [600] * 4
    assert [(own["x"], own["y"]) for own in charts["Samples per second"]["data"]] == [
        ([4, 8], [10, 16]),
        ([16], [0]),
    ]


_WITH_A_NEW_METRIC = """
from mfu_monitor.schema.metrics import DEVICE, METRICS, NEITHER, READING, Metric

fan = Metric("fan_w", "Fan", "W", READING, NEITHER, "", chart="Fan power", section=DEVICE)
METRICS[fan.key] = fan

from pathlib import Path
from mfu_monitor.report.files import write_report
from mfu_monitor.report.runs import read_runs
from mfu_monitor.sinks.wandb.dashboard_layout import SECTIONS

write_report(read_runs([Path("run.jsonl")]), Path("page.html"))
print(SECTIONS[DEVICE][-1].title, *SECTIONS[DEVICE][-1].keys)
"""


def test_a_new_row_in_the_table_of_metrics_gets_its_chart_and_its_panel():
    write(header(), *steps(0, 3, fan_w=7.0))
    done = python("-c", _WITH_A_NEW_METRIC)
    assert done.stdout == "Fan (W) perf/fan_w train/perf/fan_w\n", done.stderr
    chart = charts_of(Path("page.html").read_text(encoding="utf-8"))["Fan power"]
    assert (chart["data"][0]["y"], chart["layout"]["yaxis"]["ticksuffix"]) == ([7] * 3, " W")


def test_what_is_not_known_is_not_drawn(capsys):
    unknown = header(peaks=[{"dtype": "bf16", "theoretical_source": "not in the table"}])
    page = page_of(capsys, write(unknown, *steps(0, 3, without=["mfu", "tokens_per_s"]), explain(mfu=None)))
    assert list(charts_of(page)) == [
        "Where the step time goes",
        "TFLOP/s per device",
        "Samples per second",
        "Step time",
        "Time by module",
        "Roofline",
    ]
    assert "no bf16 peak" in page and "not in the table" in page


@pytest.mark.parametrize("records", [[], [step(0, kind="warm-up")]])
def test_a_run_that_has_just_begun_has_a_page(capsys, records):
    assert ("no step was steady" if records else "no steady step") in page_of(
        capsys, write(header(), *records)
    )


def test_runs_are_compared(capsys):
    slow, fast = (
        write(header(), *steps(0, 3, 2), name="slow"),
        write(header(attention="masked"), *steps(0, 3), name="fast"),
    )
    page = page_of(capsys, slow, fast)
    assert {own["name"]: own["y"][0] for own in charts_of(page)["MFU"]["data"]} == {"slow": 10, "fast": 20}
    assert "2.00\N{MULTIPLICATION SIGN}" in page and "count attention differently" in page


def cells_of(page, column):
    """The text of each run's cell, and whether it is marked as the best."""
    found = re.findall(rf'<td data-label="{column}"([^>]*)>(.*?)</td>', page, flags=re.DOTALL)
    return [(" ".join(re.sub(r"<.*?>", " ", text).split()), "best" in marks) for marks, text in found]


def test_every_figure_from_an_incomplete_count_is_a_lower_bound(capsys):
    older = explain()
    del older["flops_incomplete"]
    page = page_of(capsys, write(header(), *steps(0, 3, mamfu=0.25, hfu=0.3, flops_incomplete=1.0), older))
    for text in (">at least 20.0%<", ">at least 25.0%<", "HFU at least 30.0%", ">at least 20<", ">1,000<"):
        assert text in markup_of(page)
    assert "incomplete FLOP count: MFU, MAMFU, HFU<" in page and "the MFU is a lower bound" in page
    charts = charts_of(page)
    assert charts["Where the MFU goes"]["data"][0]["text"][-1] == "<b>at least 20.0%</b>"
    assert [own["hovertemplate"][:8] for own in charts["Utilisation"]["data"]] == ["at least"] * 3
    assert "at least" not in json.dumps(charts["Tokens per second"])


@pytest.mark.parametrize(
    ("incomplete", "expected"),
    [
        ("", [("10.0%", False), ("20.0% 2.00x", True)]),
        ("fast", [("10.0%", False), ("at least 20.0% at least 2.00x", True)]),
        ("slow", [("at least 10.0%", False), ("20.0% at most 2.00x", False)]),
        ("slow fast", [("at least 10.0%", False), ("at least 20.0%", False)]),
    ],
)
def test_a_comparison_claims_only_what_follows_from_lower_bounds(capsys, incomplete, expected):
    logs = [
        write(header(), *steps(0, 3, seconds, flops_incomplete=float(name in incomplete)), name=name)
        for name, seconds in (("slow", 2), ("fast", 1))
    ]
    page = markup_of(page_of(capsys, *logs)).replace("\N{MULTIPLICATION SIGN}", "x")
    assert cells_of(page, "MFU") == expected
    assert cells_of(page, "Tokens/s") == [("500", False), ("1,000 2.00x", True)]
    assert re.findall("incomplete FLOP count: (.*?)<", page) == (
        [incomplete.replace(" ", ", ")] if incomplete else []
    )


def test_the_gpus_counters_are_shown_where_a_run_has_them(capsys):
    readings = {"hfu": 0.2, "ofu": 0.08, "dram_active": 0.55, "flops_contradicted": 1.0}
    checked = write(header(), *steps(0, 3, **readings), name="checked")
    page = page_of(capsys, checked)
    for text in ("8.0%", "55.0%", "the FLOP count is too high", "beside an HFU of 20.0%"):
        assert text in markup_of(page)
    charts = charts_of(page)
    assert {own["name"]: own["y"][0] for own in charts["Utilisation"]["data"]} == {"MFU": 20, "OFU": 8}
    assert charts["Memory bandwidth in use"]["data"][0]["y"] == [55] * 3

    plain = write(header(), *steps(0, 3, 2, hfu=0.1), name="plain")
    page = page_of(capsys, plain, checked)
    assert cells_of(page, "MFU") == [("10.0%", False), ("20.0% count too high", False)]
    assert cells_of(page, "OFU") == [("\N{EN DASH}", False), ("8.0%", False)]
    page = markup_of(page_of(capsys, plain, V1)) + markup_of(page_of(capsys, V1))
    assert not re.search("OFU|andwidth|counters|GPU.*s check|at least|ower bound", page)


def test_a_spike_is_on_the_page_at_its_step(capsys):
    log = write(header(), *(step(number, 30 if number == 1234 else 1) for number in range(3000)))
    chart = charts_of(page_of(capsys, log))["Step time (log scale)"]
    assert (1234, 30) in zip(chart["data"][0]["x"], chart["data"][0]["y"], strict=True)


def test_a_page_of_too_many_runs_has_the_last_and_says_so(capsys):
    page = page_of(capsys, write(*[header(), step(0)] * (MAX_RUNS + 2)))
    assert f"last {MAX_RUNS} of {MAX_RUNS + 2} runs" in page and "run #3<" in page and "run #2<" not in page


@pytest.mark.parametrize("others", [[], [V1]])
def test_text_stays_text(capsys, others):
    page = page_of(capsys, hostile_log(), *others)
    assert not re.search(r"<img|<!--|<i>|<b>x", markup_of(page)) and HOSTILE in html.unescape(markup_of(page))
    assert not re.search(r"<img|<i>|<b>x|;%\{y\}", json.dumps(charts_of(page)))


@pytest.mark.parametrize("value", [-1e308, 1e308, 10**308])
def test_a_figure_that_no_run_can_give_is_damage(capsys, value):
    wild = explain()
    wild["waterfall"][1]["seconds"] = value
    trials = search()
    trials["trials"][0]["samples_per_s"] = value
    log = write(header(), step(0), step(1, mfu=value), wild, trials, {"type": "summary", "mfu": value})
    page = markup_of(page_of(capsys, log))
    assert "20.0%" in page and "4 lines, from line 3 on, could not be read" in page
    status, _, err = cli(capsys, "report", write(header(peaks=[PEAK | {"mamf_tflops": value}])))
    assert status == 2 and "run.jsonl, line 1: the header is damaged" in err


def test_a_run_log_is_never_overwritten(capsys):
    log, other = write(header(), step(0), name="log"), write(header(version=9), name="other.txt")
    os.link(log, "hard.html")
    os.symlink(log, "soft.html")
    before = log.read_bytes(), other.read_bytes()
    for output in (log, other, "hard.html", "soft.html", "next.JSONL"):
        status, _, err = cli(capsys, "report", log, "--output", output)
        assert status == 2 and "is a run log" in err
    assert (log.read_bytes(), other.read_bytes()) == before
    assert "is a folder" in cli(capsys, "report", log, "--output", ".")[2]


def test_a_page_is_replaced_whole_or_not_at_all(capsys, monkeypatch):
    page_of(capsys, write(header(), step(0)))
    page = page_of(capsys, V1)
    assert "33.4%" in page

    def fill_disk(path, content):
        path.write_text("half a page")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    status, _, err = cli(capsys, "report", V1, "--output", "out/page.html")
    assert status == 2 and "out/page.html could not be written (No space left" in err
    assert os.listdir("out") == ["page.html"] and Path("out/page.html").read_text(encoding="utf-8") == page


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
@pytest.mark.parametrize(("others", "width"), [([], 1366), ([V1], 500)], ids=["one", "compared"])
def test_a_browser_draws_every_chart_with_no_network_and_no_error(capsys, tmp_path, others, width):
    page = page_of(capsys, hostile_log(), *others)
    # The page's policy forbids every fetch, and the console tells of any try. This one shows that it is heard.
    Path("out/page.html").write_text(f'{page}<img src="canary.png">', encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync disable-dev-shm-usage enable-logging=stderr dump-dom window-size={width},800"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "out/page.html").as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)

    console = [line for line in result.stderr.splitlines() if ":CONSOLE" in line]
    assert len(console) == 1 and "canary.png" in console[0], console
    drawn = markup_of(result.stdout)
    charts = drawn.split('<div class="chart js-plotly-plot"')[1:]
    assert len(charts) == page.count('<div class="chart"') >= 6 and f'data-drawn="{len(charts)}"' in drawn
    assert all(re.search(r'class="(js-line|point)"', chart) for chart in charts)
    assert f">{html.escape(MARKUP)}</text>" in drawn


def test_modules_and_the_roofline_are_drawn(capsys):
    page = page_of(capsys, write(header(), *steps(0, 3), explain("layers.*.mlp")))
    charts, markup = charts_of(page), markup_of(page)
    assert [trace["x"] for trace in charts["Time by module"]["data"]] == [
        [100, 0],
        [300, 0],
        [0, 50],
        [100, 0],
    ]
    slope, top, _, modules = charts["Roofline"]["data"]
    assert (slope["x"][-1], slope["y"][-1]) == (top["x"][0], top["y"][0]) == (200e12 / 500e9, 200)
    assert (modules["x"], modules["y"]) == ([2e13 / 1e11], [2e13 / 0.5 / 1e12])
    for text in (
        "layers.*.mlp (x4)",
        "100 GB",
        "Ceiling: 50.0% MFU",
        "500 to 800 ms",
        "1.25 to 2 times as fast",
    ):
        assert text in markup
    assert markup.count("mfu-monitor tune") == 1


def test_a_roofline_without_a_bandwidth_has_no_slope(capsys):
    record = explain()
    record["roofline"] |= {"peak_gb_per_s": None, "peak_gb_per_s_source": "it is a CPU"}
    page = page_of(capsys, write(header(), *steps(0, 3), record))
    assert len(charts_of(page)["Roofline"]["data"]) == 3 and "since it is a CPU" in page


def test_an_explanation_without_modules_or_an_mfu(capsys):
    record = {key: value for key, value in explain(mfu=None).items() if key not in ("modules", "roofline")}
    record |= {"matmuls": [], "waterfall": record["waterfall"][1:]}  # as from a trace without shapes
    page = page_of(capsys, write(header(), *steps(0, 3), record))
    assert not {"Roofline", "Time by module"} & set(charts_of(page)) and "Ceiling" not in markup_of(page)
    assert "Of FLOPs" not in markup_of(page)
    status, out, _ = cli(capsys, "report", write(header(), *steps(0, 3), record, name="text.jsonl"))
    assert status == 0 and "Heaviest" in out and "of FLOPs" not in out
