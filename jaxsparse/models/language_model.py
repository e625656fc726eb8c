"""A language model as plain functions of its params."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.messages import printable
from jaxsparse.core.paths import PyTree
from jaxsparse.models import gpt2, llama
from jaxsparse.models.layers import Cache
from jaxsparse.models.text import Tokenizer, read_text
from jaxsparse.storage.errors import PathLike


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """A GPT-2 or a Llama, without its params. Its methods are the `fn` that other functions take.

    Attributes:
        module: The Flax module.
        folder: Where its config and its tokenizer are.
        start_token: The id that a text starts with, if the config names one.
        stop_tokens: The ids that end a text.
    """

    module: gpt2.GPT2 | llama.Llama = dataclasses.field(repr=False)
    folder: Path
    start_token: int | None = None
    stop_tokens: tuple[int, ...] = ()

    @property
    def config(self) -> gpt2.Config | llama.Config:
        """Its sizes, such as `vocab`, `positions`, `width` and `depth`."""
        return self.module.config

    @property
    def head(self) -> list[str]:
        """Selects the output layer, if it has weights of its own. It is usually left dense."""
        return [] if self.config.tied else ["lm_head"]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Has `encode(text)`, which gives a list of ids, and `decode(ids)`."""
        return Tokenizer(self.folder / "tokenizer.json", self.config.vocab)

    def logits(self, params: PyTree, ids: jax.Array) -> jax.Array:
        """From ids `(batch, length)`, the logits of each next token: `(batch, length, vocab)`."""
        self._check_length(ids.shape[-1])
        return self._apply(params, ids)

    def hidden(self, params: PyTree, ids: jax.Array) -> jax.Array:
        """The activations that go into the output layer: `(batch, length, width)`."""
        self._check_length(ids.shape[-1])
        return self._apply(params, ids, head=False)

    def decode(
        self, params: PyTree, ids: jax.Array, cache: Cache, position: jax.Array | int
    ) -> tuple[jax.Array, Cache]:
        """Runs ids that start at `position`. Returns logits `(batch, vocab)` and the new cache."""
        return self._apply(params, ids, cache=cache, position=position)

    def empty_cache(self, batch: int, length: int) -> Cache:
        """A KV cache for `length` tokens. Each step reads all of it, so keep it short."""
        self._check_length(check_integer("length", length))
        c, batch = self.config, check_integer("batch", batch)
        shapes = [(batch, c.block(i).key_heads, length, c.head_size) for i in range(c.depth)]
        return tuple((jnp.zeros(s, jnp.float32), jnp.zeros(s, jnp.float32)) for s in shapes)

    def read_windows(
        self,
        path: PathLike,
        count: int | None = None,
        length: int | None = None,
        encoding: str = "utf-8",
    ) -> np.ndarray:
        """A text file's first `count` windows of `length` tokens, or all its whole ones.

        The file is tokenised as one string, without special tokens, and windows do not overlap.
        """
        length = self.window_length(length)
        needed = 1 if count is None else check_integer("count", count)
        ids = self.tokenizer.encode(read_text(path, encoding))
        if len(ids) < needed * length:
            windows = "a window of {} needs" if needed == 1 else f"{needed} windows of {{}} need"
            raise ValueError(
                f"{printable(str(path))} has {len(ids):,} tokens, but {windows.format(length)} "
                f"{needed * length:,}. Give more text, or ask for fewer or shorter windows."
            )
        count = count or len(ids) // length
        return np.array(ids[: count * length], np.int32).reshape(count, length)

    def window_length(self, length: int | None = None) -> int:
        """`length` if the model takes it. By default 512 tokens, or the most that it takes."""
        if length is None:
            return min(512, self.config.positions)
        self._check_length(check_integer("length", length), least=2)
        return length

    def _apply(self, params: PyTree, ids: jax.Array, **options: Any) -> Any:
        if ids.ndim != 2:
            raise ValueError(f"ids has the shape {ids.shape}. Give token ids as (batch, length).")
        return self.module.apply({"params": params}, ids, **options)

    def _check_length(self, length: int, least: int = 1) -> None:
        if not least <= length <= self.config.positions:
            raise ValueError(
                f"The length is {length:,} tokens, but this model takes {least} to "
                f"{self.config.positions:,}."
            )
