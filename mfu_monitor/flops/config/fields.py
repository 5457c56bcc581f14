"""A config's values, checked as they are read, with the defaults of its model_type."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Either fixed by the architecture, or the name of the field that decides.
Switch = bool | str

_MAX_SIZE = 2**40


@dataclass(frozen=True)
class Fields:
    values: Mapping[str, Any]
    defaults: Mapping[str, Any]
    spellings: Mapping[str, tuple[str, ...]]

    def key(self, name: str) -> str:
        """What this config calls the field."""
        spellings = self.spellings.get(name, (name,))
        given = [key for key in spellings if self.values.get(key) is not None]
        for other in given[1:]:
            if self.values[other] != self.values[given[0]]:
                raise ValueError(f"the config's {given[0]} and {other} are one field, and they disagree")
        return (given or spellings)[0]

    def get(self, name: str) -> Any:
        # As in transformers, an explicit null is not the same as an absent field.
        return self.values.get(self.key(name), self.defaults.get(name))

    def size(self, name: str, *, least: int = 1, most: int = _MAX_SIZE) -> int:
        value, key = self.get(name), self.key(name)
        if value is None:
            raise ValueError(f"the config has no {key}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(f"the config's {key} must be a whole number, {least} or more, not {value!r}")
        if int(value) > most:
            raise ValueError(f"the config's {key} is over the limit of {most:,}")
        return int(value)

    def optional_size(self, name: str) -> int | None:
        """Returns None where the field is null, or is one that this architecture ignores."""
        return self.size(name) if name in self.defaults and self.get(name) is not None else None

    def on(self, switch: Switch) -> bool:
        if isinstance(switch, bool):
            return switch
        value = self.get(switch)
        if value not in (None, True, False):
            raise ValueError(f"the config's {switch} must be true or false, not {value!r}")
        return bool(value)

    def items(self, name: str, kind: type, *, length: int | None = None) -> list[Any] | None:
        value = self.get(name)
        if value is None:
            return None
        if not isinstance(value, list | tuple) or not all(isinstance(item, kind) for item in value):
            raise ValueError(f"the config's {name} must be a list of {kind.__name__}")
        if length is not None and len(value) < length:
            raise ValueError(f"the config's {name} has {len(value)} entries for {length} layers")
        return list(value[:length])

    @property
    def width(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=100_000)


def named_class(values: Mapping[str, Any]) -> str | None:
    """The first entry of the config's `architectures`."""
    names = Fields(values, {}, {}).items("architectures", str)
    return names[0] if names else None
