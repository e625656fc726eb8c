"""The entries of a `config.json`, checked as they are read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

BLOCKS = "jaxsparse_blocks"
"""Our own entry, for a shrunk model whose sizes the others cannot express."""


class BlockSizes(NamedTuple):
    """The sizes in which the blocks of a shrunk model may differ."""

    heads: int
    key_heads: int
    mlp_width: int


class Settings:
    """A config over the defaults that `transformers` has for its `model_type`."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.values = {**defaults, **given}

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str, if_null: int | None = None) -> int:
        value = if_null if self.get(key) is None else self.get(key)
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {value!r}, but it must be a whole number above 0.")
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{key} is {value!r}, but it must be a number above 0.")
        return float(value)

    def choice(self, key: str, supported: Sequence[Any]) -> Any:
        if (value := self.get(key)) not in supported:
            listed = ", ".join(map(repr, supported))
            raise ValueError(f"{key} is {value!r}, and only these are supported: {listed}.")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, (False, True, None)))

    def blocks(self, depth: int) -> tuple[BlockSizes, ...]:
        if (listed := self.get(BLOCKS)) is None:
            return ()
        if not isinstance(listed, list) or [type(each) for each in listed] != [dict] * depth:
            raise ValueError(f"{BLOCKS} must list an object for each of the {depth} blocks.")
        return tuple(BlockSizes(*map(Settings(x, {}).size, BlockSizes._fields)) for x in listed)
