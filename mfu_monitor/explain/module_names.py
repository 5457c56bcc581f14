"""Names the ranges that modules get in a trace, and reads those names again."""

from __future__ import annotations

import re
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from mfu_monitor.text import printable
from mfu_monitor.torch_compat.dynamo import unwrap_compiled

_PREFIX = "mfu_monitor: module "
_RANGE = re.compile(rf"{_PREFIX}(.*?)(?: \((\w*)\))?")
# The levels that torch.compile, FSDP and torch's checkpoint wrapper add to a path.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class ModuleNames:
    """The model's modules have their paths. Any other, such as a teacher or a loss, starts one with its class."""

    def __init__(self, model: nn.Module) -> None:
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._roots: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        if not _is_several_models(model):
            self._add(model, "")

    def of(self, called: Any, is_nested: bool) -> str | None:
        """Returns the name for a call. A function, or a stray module that only stands for one, is its caller's work."""
        if not isinstance(called, nn.Module):
            function = getattr(called, "__name__", "function")
            return None if is_nested else _range_name(f"{function}()", "")
        module = unwrap_compiled(called)
        if module not in self._names:
            if is_nested and next(module.parameters(), None) is None:
                return None
            root = kind = type(module).__name__
            taken = set(self._roots.values())
            while root in taken:
                root = f"{kind}#{int(root.partition('#')[2] or 1) + 1}"
            self._roots[module] = root
            self._add(module, root)
        return self._names[module]

    def _add(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            plain = ".".join(part for part in path.split(".") if part not in _WRAPPERS)
            self._names.setdefault(module, _range_name(plain, type(module).__name__))


def _is_several_models(model: nn.Module) -> bool:
    """Whether it lists different models, such as a generator and a discriminator, and not repeats of one block."""
    if type(model) is not nn.ModuleList:
        return False
    return len({tuple(weight.shape for weight in each.parameters()) for each in model}) > 1


def _range_name(path: str, kind: str) -> str:
    # The profiler writes a name into its JSON as it is.
    path = re.sub(r'["\\]', "?", printable(path))
    kind = re.sub(r"\W", "", kind)
    return f"{_PREFIX}{path} ({kind})"


def module_of(range_name: str) -> tuple[str, str] | None:
    """Returns the path and the class of a module's range, and None for any other."""
    found = _RANGE.fullmatch(range_name)
    return (found[1], found[2] or "") if found else None
