"""Saves the dashboard as a view of a wandb project. The private wandb-workspaces API that we use is here."""

from __future__ import annotations

import hashlib
import os
from typing import Any

from mfu_monitor.schema.metrics import GENERATION
from mfu_monitor.sinks.wandb.dashboard_layout import ALL_SECTIONS, PREFIXES, SECTIONS, Panel
from mfu_monitor.sinks.wandb.dashboard_process import GENERATES_VARIABLE
from mfu_monitor.sinks.wandb.figures import GENERATES, STEP_KEY

TIMEOUT_S = 10

try:
    import wandb
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as panels
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('the dashboard needs an extra: pip install "mfu-monitor[wandb]"') from error


def _panel(panel: Panel) -> Any:
    if panel.kind == "line":
        return panels.LinePlot(title=panel.title, x=panel.x, y=list(panel.keys))
    if panel.kind == "number":
        return panels.ScalarChart(title=panel.title, metric=panel.keys[0])
    if panel.kind == "bar":
        return panels.BarPlot(title=panel.title, metrics=list(panel.keys))
    return panels.ScatterPlot(title=panel.title, x=panel.x, y=panel.keys[0])


def _sections(layout: dict[str, list[Panel]]) -> list[Any]:
    return [
        workspaces.Section(
            name=title,
            panels=list(map(_panel, members)),
            is_open=True,
            layout_settings=workspaces.SectionLayoutSettings(columns=len(members), rows=1),
        )
        for title, members in layout.items()
    ]


def _new_view(entity: str, project: str, name: str) -> Any:
    try:
        view = workspaces.Workspace(
            entity=entity,
            project=project,
            name=name,
            sections=_sections(SECTIONS),
            settings=workspaces.WorkspaceSettings(x_axis=STEP_KEY),
        )
    except ValueError as error:
        raise ValueError(f"wandb does not take {name!r} as the name of a view: leave out emoji") from error
    # wandb would draw a random id. One that follows from the name is how a second call finds the view.
    view._internal_name = f"nw-mfu{hashlib.sha256(name.encode()).hexdigest()[:8]}-v"
    return view


def _existing(view: Any) -> Any:
    try:
        return workspaces.Workspace.from_url(view.url)
    except ValueError as error:
        if str(error).startswith("Workspace") and "not found" in str(error):
            return None
        raise


def _has_generation(api: Any, existing: Any, path: str) -> bool:
    """The view is the whole project's, so a run that does not generate leaves the section to those that do."""
    if os.environ.get(GENERATES_VARIABLE):
        return True
    if existing and any(section.name == GENERATION for section in existing.sections):
        return True
    logged = [{f"summary_metrics.{prefix}{GENERATES}": {"$exists": True}} for prefix in PREFIXES]
    try:
        return len(api.runs(path, filters={"$or": logged}, per_page=1)) > 0
    except Exception:  # the rest of the view is still worth saving
        return False


def save(entity: str, project: str, name: str) -> tuple[str, bool]:
    """Returns the view's URL, and whether it existed. Its run filters and colours are kept."""
    view = _new_view(entity, project, name)
    try:
        api = wandb.Api(timeout=TIMEOUT_S)  # fails early without a login or a connection
        existing = _existing(view)
        if _has_generation(api, existing, f"{entity}/{project}"):
            view.sections = _sections(ALL_SECTIONS)
        if existing:
            existing.sections = view.sections
        return (existing or view).save().url, existing is not None
    except Exception as error:  # the classes differ between wandb's versions and transports
        raise OSError(_reason(error)) from error


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:300] or type(error).__name__
    if "wandb login" in text or "wandb.login" in text:
        return "you are not logged in to wandb: run `wandb login`, or set WANDB_API_KEY"
    if "did not respond in time" in text:  # wandb retries in silence, and then blames its own service
        return f"wandb could not be reached in {TIMEOUT_S} s: check the connection and WANDB_BASE_URL"
    if "Max retries exceeded" in text:  # an older wandb, which asks through `requests`
        return "wandb could not be reached: check the connection and WANDB_BASE_URL"
    return f"the request to wandb failed ({text})"
