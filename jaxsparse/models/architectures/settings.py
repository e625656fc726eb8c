"""The entries of a `config.json`, checked as they are read."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.errors import InputError

BLOCKS = "jaxsparse_blocks"
"""Our own entry, for a shrunk model whose sizes the others cannot express."""

# Far above any real model's. They keep a mistyped config from exhausting memory or overflowing.
_LARGEST_SIZE = 2**24
MOST_BLOCKS = MOST_HEADS = LARGEST_HEAD = 2**12
MOST_POSITIONS = 2**31 - 1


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

    def size(
        self, key: str, if_null: int | None = None, most: int = _LARGEST_SIZE, least: int = 1
    ) -> int:
        value = if_null if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value <= most:
            raise InputError(
                f"{key} is {value!r}, but it must be a whole number, {least} to {most:,}."
            )
        return value

    def divisor(self, key: str, total: int, of: str, if_null: int | None = None) -> int:
        value = self.size(key, if_null)
        if total % value:
            raise InputError(f"{key} is {value}, which does not divide the {total} {of}.")
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise InputError(f"{key} is {value!r}, but it must be a number above 0.")
        return float(value)

    def choice(self, key: str, supported: Sequence[Any]) -> Any:
        value = self.get(key)
        if value not in supported:
            listed = ", ".join(map(repr, supported))
            raise InputError(f"{key} is {value!r}, and only these are supported: {listed}.")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, (False, True, None)))

    def blocks(self, depth: int, least: int = 1) -> tuple[BlockSizes, ...]:
        listed = self.get(BLOCKS)
        if listed is None:
            return ()
        if not isinstance(listed, list) or [type(each) for each in listed] != [dict] * depth:
            raise InputError(f"{BLOCKS} must list an object for each of the {depth} blocks.")
        blocks = []
        for each in listed:
            block = Settings(each, {})
            heads = block.size("heads", most=MOST_HEADS, least=least)
            key_heads = block.divisor("key_heads", heads, "heads") if heads else 0
            blocks.append(BlockSizes(heads, key_heads, block.size("mlp_width", least=least)))
        return tuple(blocks)
