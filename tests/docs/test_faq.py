"""The FAQ quotes every warning that the package can give, and no other.

The warnings are read from the source, wherever their files are: each call of `warn` or `warn_once` is followed back
through variables and functions to its text, with … for the parts that are known only at run time.
"""

import ast
import itertools
import re
from collections import defaultdict

import pytest

from tests.docs.pages import text_of
from tests.support.helpers import ROOT

UNKNOWN = "…"
WARNS = re.compile(r"_?warn(_once)?")
MAX_HOPS = 8


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


class Source:
    def __init__(self, modules):
        self.functions = defaultdict(list)
        self.constants = defaultdict(list)
        self.calls = []
        for path, text in modules.items():
            tree = ast.parse(text)
            for node in tree.body:
                if isinstance(node, ast.Assign):
                    self.constants[name_of(node.targets[0])].append(node.value)
            self._index(tree, path, tree)

    def _index(self, node, path, scope):
        if isinstance(node, ast.FunctionDef):
            scope = node
            self.functions[node.name].append((path, node))
        if isinstance(node, ast.Call) and WARNS.fullmatch(name_of(node.func)):
            self.calls.append((path, node, scope))
        for child in ast.iter_child_nodes(node):
            self._index(child, path, scope)

    def warnings(self):
        """Each warning's place, and the texts that it can have."""
        for path, call, scope in self.calls:
            inside = getattr(scope, "name", "")
            if not (
                WARNS.fullmatch(inside) or inside in ("__call__", "speak_up")
            ):  # those only pass a message on
                message = [*call.args, *(keyword.value for keyword in call.keywords)][-1]
                texts = self._texts(message, path, scope, MAX_HOPS)
                yield f"{path}:{call.lineno}", {text for text in texts if re.search(r"\w+ \w+", text)}

    def _texts(self, node, path, scope, hops):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return {node.value}
        if isinstance(node, ast.JoinedStr):
            parts = [self._part(part, path, scope, hops) for part in node.values]
            return set(map("".join, itertools.product(*parts)))
        origins = self._origins(node, path, scope) if hops else []
        return set().union(*(self._texts(*origin, hops - 1) for origin in origins)) or {UNKNOWN}

    def _part(self, part, path, scope, hops):
        """Inside an f-string only variables are followed, since a call there gives a detail such as an error."""
        value = getattr(part, "value", None) if isinstance(part, ast.FormattedValue) else part
        return {UNKNOWN} if isinstance(value, ast.Call) else self._texts(value, path, scope, hops)

    def _origins(self, node, path, scope):
        """The expressions that this one may get its value from, each with its file and function."""
        if isinstance(node, ast.Call):
            everywhere = self.functions[name_of(node.func)]
            is_local = isinstance(node.func, ast.Name) or name_of(getattr(node.func, "value", None)) == "self"
            functions = [found for found in everywhere if is_local and found[0] == path] or everywhere
            return [
                (inner.value, home, function)
                for home, function in functions
                for inner in ast.walk(function)
                if isinstance(inner, ast.Return)
            ]
        values = []
        if isinstance(node, ast.Name):
            values = list(self._assigned(node, scope)) or self.constants[node.id]
        elif isinstance(node, ast.IfExp):
            values = [node.body, node.orelse]
        elif isinstance(node, ast.BinOp):
            values = [node.left, node.right]
        elif isinstance(node, ast.List | ast.Tuple):
            values = node.elts
        return [(value, path, scope) for value in values]

    @staticmethod
    def _assigned(name, scope):
        """The value that a local variable was last given above its use, and what was appended to it."""
        given = []
        for node in ast.walk(scope):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if getattr(target, "id", None) == name.id and node.lineno <= name.lineno:
                    given.append(node.iter if isinstance(node, ast.For) else node.value)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == f"{name.id}.append":
                yield node.args[0]
        if given := [value for value in given if value is not None]:
            yield max(given, key=lambda value: value.lineno)


def begins_with(text, quote):
    return re.match(".*".join(map(re.escape, quote.split(UNKNOWN))), text) is not None


@pytest.fixture(scope="module")
def warnings():
    paths = sorted((ROOT / "mfu_monitor").rglob("*.py"))
    source = Source({path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in paths})
    return dict(source.warnings())


@pytest.fixture(scope="module")
def quotes():
    return re.findall(r"^> (.+)$", text_of("docs/faq.md"), re.M)


def test_a_message_is_followed_to_its_text():
    module = """
ADVICE = "Try again."

def describe(step):
    return f"step {step} was slow"

def run(self, step):
    message = "it broke."
    self._warn_once("topic", f"{message} {ADVICE}")
    if message := describe(step):
        warn(message)
"""
    found = dict(Source({"a.py": module}).warnings())
    assert found == {"a.py:9": {"it broke. Try again."}, "a.py:11": {"step … was slow"}}


def test_the_text_of_every_warning_is_found(warnings):
    assert [place for place, texts in warnings.items() if not texts] == []


def test_every_warning_is_quoted(warnings, quotes):
    unquoted = [
        f"{place}: {text}"
        for place, texts in warnings.items()
        for text in texts
        if not any(begins_with(text, quote) for quote in quotes)
    ]
    assert not unquoted, "quote these in docs/faq.md:\n" + "\n".join(unquoted)


def test_every_quote_is_a_warning(warnings, quotes):
    texts = set().union(*warnings.values())
    assert [quote for quote in quotes if not any(begins_with(text, quote) for text in texts)] == []
