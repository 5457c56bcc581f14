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

_NAME = (
    r"key|token(?!i[sz])|secret|pass|pwd|(?<![a-z])(?:pw|pat|sig|dsn)(?![a-z])|cred|auth|bearer|cookie|hook"
)
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_TOKEN_COUNT = re.compile(r"tokens\w*=[\d_.]{1,16}(e\d+|[kmbt])?$", re.IGNORECASE)  # as in --max-tokens 512
_SECRET_VALUE = re.compile(
    rf"""
      (?i: (?:{_NAME}) [\w"'-]* [=:\s] )                        # a setting inside it, as in JSON or a header
    | \w : [^\s@]+ @ | :// .* [@?\#] | ://hooks | /webhooks?/     # a login, or a URL that grants access
    | (?<![\w-]) (?:hf_|[spr]k[-_]|gh[a-z]_|github_pat_|glpat-|xox[a-z]-|wandb_v\d_|AIza) [\w-]{{6}}
    | [A-Za-z\d]{{20}} | (?=[A-Za-z]{{0,15}}\d) [A-Za-z\d]{{16}}  # no word is like that
    | [\dA-Fa-f]{{4}} (?:-[\dA-Fa-f]{{4}}){{4}}                   # a UUID
    | ^ (?=(?:[^A-Z]*[A-Z]){{8}}) [A-Za-z\d/+]{{32}}              # base 64
    """,
    re.VERBOSE,
)
_SETTING = re.compile(r"[-+]*[A-Za-z_][\w.-]*(?==)")  # the name in --name=value, or in Hydra's name=value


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
    known = [value for name, value in environment.items() if _SECRET_NAME.search(name) and len(value) >= 8]
    known = [value for value in known if not os.path.isabs(value)]  # such as PWD's

    def shown(name: str, value: str) -> str:
        is_named = _SECRET_NAME.search(name) and not _TOKEN_COUNT.search(f"{name}={value}")
        is_secret = is_named or len(value) > _LONGEST_COMMAND or _SECRET_VALUE.search(value)
        return HIDDEN if is_secret or any(secret in value for secret in known) else value

    flag = ""  # whose values these are
    for argument in map(str, arguments):
        if _SECRET_NAME.search(flag) and not argument.startswith("--"):
            yield shown(flag, argument)
        elif (name := _SETTING.match(argument)) and shown("", name[0]) != HIDDEN:
            flag = ""
            yield f"{name[0]}={shown(name[0], argument[name.end() + 1 :])}"
        else:
            flag = argument if argument.startswith("-") else flag
            yield shown("", argument)
