"""Renders runs as one HTML page that holds its own scripts and fetches nothing."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from mfu_monitor.report import cost, headlines, module_charts, plots, tuning_charts
from mfu_monitor.report.compare.comparison import against_first
from mfu_monitor.report.compare.result import headline, sections
from mfu_monitor.report.runs import Run
from mfu_monitor.report.step_charts import step_charts
from mfu_monitor.schema import explanation
from mfu_monitor.schema.records import TRAINING
from mfu_monitor.schema.summary import bounded, brief_text, ceiling_mfu, generates_without_training, standing
from mfu_monitor.schema.version import __version__
from mfu_monitor.text import duration, money, number, percent

MAX_RUNS = 48  # keeps the page under 10 MB


def render(runs: Sequence[Run], price: float | None = None) -> str:
    notices: dict[str, list[str]] = {}
    if len(runs) > MAX_RUNS:
        message = f"These are the last {MAX_RUNS} of {len(runs):,} runs. The option --json prints them all."
        notices[message] = []
        runs = runs[-MAX_RUNS:]
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.globals["try_them"] = explanation.TRY_THEM
    templates.filters.update(
        duration=duration,
        number=number,
        percent=percent,
        grouped="{:,}".format,
        color=plots.color_of,
        bounded=bounded,
        brief=brief_text,
        tile_rows=headlines.tile_rows,
        waterfall=tuning_charts.waterfall,
        module_bars=module_charts.module_bars,
        roofline=module_charts.roofline,
        amount=explanation.amount,
        ceiling=explanation.ceiling_text,
        module_label=explanation.module_label,
        module_remarks=explanation.module_remarks,
        predicted=explanation.predicted_text,
        speed_up=explanation.speed_up_text,
        standing=standing,
        ceiling_mfu=ceiling_mfu,
        headline=headline,
        sections=sections,
        money=money,
        cost_phrases=cost.cost_phrases,
        drop=cost.drop_text,
        saving=cost.saving_text,
    )
    templates.tests.update(
        of_training=lambda summary: summary.stage == TRAINING,
        showing_flops_shares=explanation.shows_flops_shares,
        generating_without_training=generates_without_training,
    )
    scripts = [get_plotlyjs(), _asset("page.js")]
    return templates.get_template("page.html").render(
        runs=runs,
        notices=notices | headlines.notices(runs),
        comparisons=headlines.comparisons(runs),
        changes=against_first(runs, price),
        price=price,
        step_charts=step_charts(runs),
        averaged=any(curve.extremes for run in runs for curve in run.curves.values()),
        batch_size_charts=tuning_charts.batch_size_charts(runs),
        version=__version__,
        style=Markup(_asset("page.css")),
        scripts=map(Markup, scripts),
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
