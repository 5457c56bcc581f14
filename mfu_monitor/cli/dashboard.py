"""`mfu-monitor dashboard` saves the monitor's charts as a view of a wandb project."""

import contextlib
import io
import re
from typing import Annotated, Any

import typer

from mfu_monitor.cli.output import Json, print_json, print_table


def dashboard(
    target: Annotated[str, typer.Argument(metavar="ENTITY/PROJECT", help="The wandb project.")],
    name: Annotated[str, typer.Option(help="The view's name. One of that name is updated.")] = "MFU",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the layout, and use no network.")] = False,
    json: Json = False,
) -> None:
    """Save a wandb workspace with the monitor's charts, and print its URL."""
    from mfu_monitor.sinks.wandb.dashboard_layout import SECTIONS

    if not (match := re.fullmatch(r"([^/\\#?%:\s]+)/([^/\\#?%:]{1,128})/?", target.strip())):
        raise ValueError(f"give the project as ENTITY/PROJECT, such as my-team/llama, not {target!r:.100}")
    if not name.strip():
        raise ValueError("--name is empty")
    entity, project = match.groups()
    result: dict[str, Any] = {"entity": entity, "project": project, "name": name}
    if not dry_run:
        from mfu_monitor.sinks.wandb.dashboard import save

        with contextlib.redirect_stderr(io.StringIO()):  # no remarks of wandb's, and no prompt for a key
            result["url"], result["updated"] = save(entity, project, name)
    if json:
        sections = [
            {"name": title, "panels": [p._asdict() for p in panels]} for title, panels in SECTIONS.items()
        ]
        print_json({**result, "sections": sections})
    elif dry_run:
        print(f"The view {name!r} of {entity}/{project} would hold:\n")
        rows = [
            (title if index == 0 else "", panel.title, panel.kind, panel.x or "", ", ".join(panel.keys))
            for title, panels in SECTIONS.items()
            for index, panel in enumerate(panels)
        ]
        print_table(("section", "panel", "kind", "x", "keys"), rows, text_columns=5)
    else:
        print(result["url"])
