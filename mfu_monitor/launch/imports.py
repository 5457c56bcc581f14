"""Acts on a module once the script has imported it, so that nothing is imported for our sake."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]


class Imports:
    """A finder that finds nothing itself. An action must not raise, as it runs inside the script's `import`."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Action]] = {}
        self._asking: set[str] = set()  # the names that the other finders are being asked for

    def when_imported(self, name: str, action: Action) -> None:
        if module := sys.modules.get(name):
            action(module)
            return
        self._waiting.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # one may be in use

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, name: str) -> None:
        for action in self._waiting.pop(name, ()):
            action(sys.modules[name])


class _Loader:
    def __init__(self, loader: Any, imported: Callable[[str], None]) -> None:
        self._loader = loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._imported(spec.name)
