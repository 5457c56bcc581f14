"""Finds which code is running, for the run log's header: the command, and its git commit.

People attach run logs to pull requests, so an argument that may be a secret is left out. When in doubt it is.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from mfu_monitor.safety.interrupts import ours
from mfu_monitor.schema.records import Origin

HIDDEN = "***"
_LONGEST_COMMAND = 4000  # characters
_GIT_TIMEOUT_S = 2

_NAME = "key|token(?!i[sz])|secret|pass|pwd|cred|auth|bearer|cookie|hook|jwt|login|user"
_NAME += "|(?<![a-z])(?:pw|pin|pat|sig|dsn)(?![a-z])"
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
# Under a name that only has such a word in it, as --num_key_value_heads does, a number or a switch is no secret.
_ENDS_AS_SECRET = re.compile(f"(?:{_NAME}|password|passwd|passcode)$", re.IGNORECASE)
_PLAIN_VALUE = re.compile(r"true|false|[\d_.]{1,14}(e-?\d+|[kmbt])?", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    rf"""
      (?i: (?:{_NAME}) [\w"'-]* [=:\s] )                          # a setting inside it, as in JSON or a header
    | \w : [^\s@]+ @ | :// .* [@?\#] | ://hooks | /webhooks?/     # a login, or a URL that grants access
    | (?<![\w-]) (?:hf_|[spr]k[-_]|gh[a-z]_|github_pat_|glpat-|xox[a-z]-|wandb_v\d_|AIza) [\w-]{{6}}
    | [A-Za-z\d]{{20}} | (?=[A-Za-z]{{0,15}}\d) [A-Za-z\d]{{16}}  # no word is like that
    | [\dA-Fa-f]{{4}} (?:-[\dA-Fa-f]{{4}}){{4}}                   # a UUID
    """,
    re.VERBOSE,
)
# Base 64 changes between digits, small letters and capitals more often than any model's name does.
_BASE_64, _TURN = re.compile(r"[\w+/-]{20,}"), re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")
_MOST_TURNS = 6
_FLAG = re.compile(r"--.*|-[A-Za-z]")
_WORD = re.compile(r"[-+]*[A-Za-z_][\w.-]*")  # that can name a value: --name, name=value, or NAME before it


def find_origin() -> Origin:
    arguments = without_secrets(sys.argv[:_LONGEST_COMMAND], os.environ)
    command = " ".join(own if own.endswith(HIDDEN) else shlex.quote(own) for own in arguments)
    command = command[:_LONGEST_COMMAND].encode(errors="replace").decode()  # an argument can be any bytes
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    # An installed program, such as a trainer's command, is in no repository, but its config may well be.
    for folder in dict.fromkeys([os.path.dirname(script) or ".", "."]):
        if commit := _git(folder, "rev-parse", "--verify", "HEAD"):
            changes = _git(folder, "status", "--porcelain", "--untracked-files=no", "--ignore-submodules")
            return Origin(command=command, git_commit=commit, git_dirty=bool(changes))
    return Origin(command=command)


def _git(folder: str, *arguments: str) -> str:
    """Returns "" where there is no git or no repository, or where the answer is slow to come."""
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S)
    except ours(OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def without_secrets(arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[str]:
    """The environment is only looked at, for the secrets that a shell has put in, as in `--hub $HF_TOKEN`."""
    known = [value for name, value in environment.items() if _ENDS_AS_SECRET.search(name) and len(value) >= 8]
    known = [value for value in known if not os.path.isabs(value) and value != environment.get("USER")]

    def shown(name: str, value: str) -> str:
        is_secret = _is_named_as_secret(name, value) or _looks_secret(value)
        return HIDDEN if is_secret or any(secret in value for secret in known) else value

    flag = ""  # whose values these are
    before = ""  # the argument before this one, if it can be a name
    for argument in map(str, arguments):
        name, is_setting, value = argument.partition("=")
        if _FLAG.fullmatch(argument):
            flag = before = ""
        if _SECRET_NAME.search(flag) or _SECRET_NAME.search(before):
            yield shown(f"{flag} {before}".strip(), argument)
        elif is_setting and _WORD.fullmatch(name) and shown("", name) != HIDDEN:
            yield f"{name}={shown(name, value)}"
        else:
            yield shown("", argument)
        before = argument if _WORD.fullmatch(argument) else ""
        if argument.startswith("-") and not _SECRET_NAME.search(flag):
            flag, before = before, ""


def _is_named_as_secret(name: str, value: str) -> bool:
    return bool(
        _SECRET_NAME.search(name) and (_ENDS_AS_SECRET.search(name) or not _PLAIN_VALUE.fullmatch(value))
    )


def _looks_secret(value: str) -> bool:
    if len(value) > _LONGEST_COMMAND or _SECRET_VALUE.search(value):
        return True
    return any(len(_TURN.findall(run)) > _MOST_TURNS for run in _BASE_64.findall(value))
