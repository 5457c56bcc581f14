"""Writes the manual's reference pages and its tables of logged keys and published runs from the code.

Run `python -m docs.generate` in the repository's root. The pages are committed, so that they can be read without
building the site, and a test fails when they are stale.
"""

import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

import mfu_monitor
from mfu_monitor.cli import app
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from mfu_monitor.options import CONVENTIONS
from mfu_monitor.schema.metrics import METRICS
from mfu_monitor.schema.published import published_runs
from mfu_monitor.schema.summary import Summary

DOCS = Path(__file__).parent
COMMAND = "python -m docs.generate"
NOTICE = f"<!-- Written from the code by `{COMMAND}`. Do not edit. -->"

# Classes whose public methods are for the user. Those of the callbacks are mostly their trainer's hooks.
METHODS = {
    "MFUCallback": ["summary", "phase"],
    "MFUTrainerCallback": ["summary", "phase"],
    "Monitor": [name for name in vars(mfu_monitor.Monitor) if not name.startswith("_")],
}
ARGS = re.compile(r"^Args:\n((?:    .*(?:\n|$))+)", re.MULTILINE)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def page(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in (NOTICE, *blocks) if block) + "\n"


def names(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def docstring(thing: Any) -> str:
    """A class's docstring goes on with that of its `__init__`."""
    texts = [thing.__doc__]
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        texts.append(thing.__init__.__doc__)
    return "\n\n".join(
        inspect.cleandoc(f"\n{text}" if text.startswith("Args:") else text) for text in texts if text
    )


def described_arguments(thing: Any) -> dict[str, str]:
    """The entries of Google-style "Args:" sections. One entry may name several arguments."""
    described = {}
    for section in ARGS.findall(docstring(thing)):
        for entry in re.split(r"\n(?=\S)", textwrap.dedent(section).strip()):
            arguments, _, text = entry.partition(": ")
            described |= dict.fromkeys(arguments.split(", "), " ".join(text.split()))
    return described


def prose(thing: Any) -> str:
    """The docstring without its arguments, and without indented examples, which the task pages show better."""
    paragraphs = re.split(r"\n{2,}", ARGS.sub("", docstring(thing)).strip("\n"))
    return "\n\n".join(text for text in paragraphs if not text.startswith("    "))


def parameters(thing: Any) -> list[inspect.Parameter]:
    if not callable(thing) or thing is mfu_monitor.MonitorWarning:
        return []
    return [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]


def call(name: str, given: list[inspect.Parameter]) -> str:
    bare = [p.replace(annotation=p.empty) for p in given]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def result_of(function: Any) -> type | None:
    annotation = inspect.signature(function).return_annotation
    result = getattr(sys.modules[function.__module__], str(annotation), annotation)
    return result if inspect.isclass(result) else None


def members(result: type) -> list[str]:
    fields = [p.name for p in parameters(result) if p.kind != p.POSITIONAL_ONLY]
    extras = [
        call(name, parameters(value)) if inspect.isfunction(value) else name
        for owner in result.__mro__
        if owner.__module__.startswith("mfu_monitor")
        for name, value in vars(owner).items()
        if isinstance(value, property) or inspect.isfunction(value)
    ]
    return [name for name in fields + extras if not name.startswith("_")]


def api_entry(thing: Any, shared: dict[str, str]) -> Iterator[str]:
    """`shared` describes the arguments that an earlier entry has listed."""
    name, given = thing.__name__, parameters(thing)
    yield f"## `{name}`"
    if given:
        signature = textwrap.fill(call(name, given), 90, subsequent_indent="    ", break_long_words=False)
        yield f"```text\n{signature}\n```"
    yield prose(thing)
    own = {
        argument: text
        for argument, text in described_arguments(thing).items()
        if shared.get(argument) != text
    }
    if rows := [[f"`{p.name}`", own[p.name]] for p in given if p.name in own]:
        yield table(["Argument", "Meaning"], rows)
    if rows := [member_row(thing, member) for member in METHODS.get(name, [])]:
        yield table(["Member", "Use"], rows)
    if inspect.isfunction(thing) and (result := result_of(thing)):
        yield f"The result has {names(members(result))}."


def member_row(owner: type, name: str) -> list[str]:
    member = getattr(owner, name)
    shown = name if isinstance(member, property) else call(name, parameters(member))
    return [f"`{shown}`", " ".join((inspect.getdoc(member) or "").split())]


def api_page() -> Iterator[str]:
    yield "# API"
    yield (
        "Import `MFUTrainerCallback` from `mfu_monitor.integrations.transformers`, and the other classes and "
        "functions\nfrom `mfu_monitor`."
    )
    yield from api_entry(mfu_monitor.MFUCallback, {})
    options = described_arguments(mfu_monitor.MFUCallback)
    yield from api_entry(MFUTrainerCallback, options)
    yield from api_entry(mfu_monitor.Monitor, options)
    yield "## `Summary`"
    yield f"This is what `summary()` returns. {prose(Summary)}"
    yield f"It has {names(members(Summary))}."
    for name in sorted(set(mfu_monitor.__all__) - {*METHODS, "__version__"}, key=str.lower):
        yield from api_entry(getattr(mfu_monitor, name), {})


def option_row(option: Any) -> list[str]:
    is_argument = option.param_type_name == "argument"
    spellings = [option.name.upper()] if is_argument else [*option.opts, *option.secondary_opts]
    default = ""
    if option.required:
        default = "required"
    elif option.default is not None and option.default is not False and option.default != "":
        default = f"`{option.default}`"
    return [names(spellings), default, option.help or ""]


def command_entries(name: str, group: Any) -> Iterator[str]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from command_entries(f"{name} {word}", command)
            continue
        yield f"## `{name} {word}`"
        yield inspect.cleandoc(command.help)
        yield table(["Option", "Default", "Meaning"], map(option_row, command.params))


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`mfu-monitor COMMAND --help` prints the same. A mistake in a command gives one line on stderr and exit "
        "status 2."
    )
    yield from command_entries("mfu-monitor", typer.main.get_command(app))


def keys_table() -> str:
    rows = (
        [f"`{key}`", metric.unit, metric.aggregate.value, metric.better.value, metric.description]
        for key, metric in METRICS.items()
    )
    return table(["Key", "Unit", "Over several steps", "Better", "Meaning"], rows)


def published_table() -> str:
    rows = (
        [f"[{run}]({run.source})", *(f"{run.mfu(attention):.1%}" for attention in CONVENTIONS), run.note]
        for run in sorted(published_runs(), key=lambda run: (run.dtype, run.gpu, run.layers * run.width**2))
    )
    return table(["Run", *(f"MFU, {attention}" for attention in CONVENTIONS), "Note"], rows)


def with_part(path: Path, part: str) -> str:
    before, start, rest = path.read_text(encoding="utf-8").partition(NOTICE)
    _, end, after = rest.partition("<!-- End of the generated part. -->")
    return f"{before}{start}\n\n{part}\n\n{end}{after}"


def pages() -> dict[Path, str]:
    """What each generated page should hold."""
    parts = {DOCS / "metrics.md": keys_table(), DOCS / "good-mfu.md": published_table()}
    return {
        DOCS / "reference/api.md": page(api_page()),
        DOCS / "reference/commands.md": page(commands_page()),
        **{path: with_part(path, part) for path, part in parts.items()},
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
