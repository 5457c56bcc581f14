"""The arguments that name a user's script, for the commands that start one."""

import os
import shutil
import sys
from typing import Annotated

import typer

# All that follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}
PYTHON_FILES = (".py", ".pyc", ".pyz")

Command = Annotated[
    list[str],
    typer.Argument(
        metavar="SCRIPT ARGS... | -m MODULE ARGS... | -- COMMAND...",
        help="A Python script, a module, or any command that starts one, such as torchrun.",
    ),
]
Module = Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")]


def is_verbatim(words: list[str]) -> bool:
    return sys.argv[-len(words) - 1 :][:1] == ["--"]


def resolved(words: list[str], *, is_module: bool) -> list[str]:
    """A script runs under this Python. After `--`, or if it is no Python file, a program runs as it is."""
    if is_module:
        return [sys.executable, "-m", *words]
    first = words[0]
    is_python = first.endswith(PYTHON_FILES)
    if shutil.which(first) and (is_verbatim(words) or not is_python):
        return words
    if not os.path.exists(first):
        raise FileNotFoundError(f"there is no {'script' if is_python else 'script or command'} {first}")
    if first.endswith(".sh"):
        raise PermissionError(f"{first} is not a command. Put `-- bash` before it.")
    if first.endswith(".ipynb"):
        raise ValueError(f"{first} is a notebook. Call `mfu_monitor.attach()` in its first cell.")
    return [sys.executable, *words]
