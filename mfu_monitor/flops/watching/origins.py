"""Links each product in backward to its forward, whose module and attention mask it takes over."""

from __future__ import annotations

from mfu_monitor.flops.count import Entry
from mfu_monitor.torch_compat import autograd


class Origins:
    """The running node tells a gradient's forward. It is asked only where that matters: see `MOST_NODES`."""

    def __init__(self) -> None:
        self._by_node: dict[int, Entry] = {}
        self._by_size: dict[float, Entry] = {}  # the latest
        self._modules: set[str] = set()
        self._batched: list[Entry] = []  # which may yet turn out to be masked
        self._has_masks = False
        self._questions_left = autograd.MOST_NODES

    def remember(self, entry: Entry, differentiable: bool) -> None:
        number = autograd.next_node_number() - 1
        if differentiable or number not in self._by_node:
            self._by_node[number] = self._by_size[entry.flops] = entry
        self._modules.add(entry.module)
        if entry.operator in ("aten::bmm", "aten::baddbmm"):
            self._batched.append(entry)

    def inherit(self, entry: Entry) -> None:
        while self._batched:
            self._has_masks |= self._batched.pop().kept < 1
        may_be_masked = self._has_masks and entry.operator == "aten::bmm"
        if len(self._modules) > 1 or may_be_masked:
            if origin := self._find(entry):
                entry.module = origin.module
                if may_be_masked and entry.flops == origin.flops:
                    entry.kept = origin.kept
        elif self._modules:
            (entry.module,) = self._modules

    def _find(self, entry: Entry) -> Entry | None:
        if not self._questions_left:  # as in a long recurrence, whose products repeat
            return self._by_size.get(entry.flops) or self._by_size.get(entry.flops / 2)
        self._questions_left -= 1
        node = autograd.running_node()
        return self._by_node.get(autograd.node_number(node)) if node else None
