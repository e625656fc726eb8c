"""A language model as plain functions of its params."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted
from jaxsparse.core.paths import PyTree
from jaxsparse.core.sharding import is_traced
from jaxsparse.models.architectures.base import HEAD
from jaxsparse.models.architectures.layers import Cache
from jaxsparse.models.chat_files import ChatFile
from jaxsparse.models.checks import check_ids
from jaxsparse.models.model import Model
from jaxsparse.models.tokenizer import Tokenizer
from jaxsparse.models.windows import TextWindows
from jaxsparse.storage.errors import PathLike
from jaxsparse.storage.huggingface import read_config


@dataclasses.dataclass(frozen=True)
class LanguageModel(Model):
    """A GPT-2 or a Llama without its params. Its methods are the `fn` that other functions take.

    Attributes:
        module: The Flax module.
        folder: Where its config and its tokenizer are.
        start_token: The id that a text starts with, if the config names one.
        stop_tokens: The ids that end a text.
        stored_dtypes: The dtype that its checkpoint has for each param, by path.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> ids = np.array([model.tokenizer.encode("The model")])
        >>> model.logits(params, ids).shape == (*ids.shape, model.config.vocab)
        True
    """

    start_token: int | None = None
    stop_tokens: tuple[int, ...] = ()

    @property
    def head(self) -> list[str]:
        """Selects the output layer, if it has weights of its own. It is usually left dense."""
        return [] if self.config.tied else [HEAD]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Has `encode(text)`, which gives a list of ids, and `decode(ids)`."""
        return Tokenizer(self.folder / "tokenizer.json", self.config.vocab)

    @functools.cached_property
    def prompt_start(self) -> tuple[int, ...]:
        """The ids that the tokenizer puts before every prompt: Llama's start token, or none.

        In a folder without a tokenizer, this is the config's `bos_token_id`.
        """
        if (self.folder / "tokenizer.json").exists():
            return self.tokenizer.prefix()
        named = read_config(self.folder).get("bos_token_id")
        return (named,) if named is not None and named == self.start_token else ()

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
        """Runs ids that start at `position`. Returns logits `(batch, vocab)` and the new cache.

        Ids that do not fit into the cache are an error. Under `jit`, where the position is not
        known, they give NaN.
        """
        _, _, room, _ = cache[0][0].shape
        length = ids.shape[-1]
        if length > room or not (is_traced(position) or 0 <= position <= room - length):
            where = "" if is_traced(position) else f" from position {position}"
            raise InputError(
                f"{counted(length, 'token')}{where} cannot go into a cache with the positions 0 to "
                f"{room - 1}. Make a longer one with empty_cache."
            )
        logits, cache = self._apply(params, ids, cache=cache, position=position)
        fits = (position >= 0) & (position <= room - length)
        return jnp.where(fits, logits, jnp.nan), cache

    def empty_cache(self, batch: int, length: int) -> Cache:
        """A KV cache for `length` tokens. Each step reads all of it, so keep it short."""
        self._check_length(check_integer("length", length))
        batch = check_integer("batch", batch)
        c = self.config
        cache = []
        for index in range(c.depth):
            shape = (batch, c.block(index).key_heads, length, c.head_size)
            cache.append((jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)))
        return tuple(cache)

    def read_windows(
        self,
        path: PathLike,
        count: int | None = None,
        length: int | None = None,
        encoding: str = "utf-8",
        *,
        column: str | None = None,
    ) -> np.ndarray:
        """A file's first `count` windows of `length` tokens, or all its whole ones.

        The file is plain text, or JSON Lines, CSV or TSV, whose `text` fields (or those named by
        `column`) are joined by blank lines. Records of `messages` go through the chat template.
        It is tokenized as one string, as far as is needed. Windows do not overlap, and each starts
        with `prompt_start`.
        """
        needed = 1 if count is None else check_integer("count", count)
        file = ChatFile(Path(path), encoding, column, model_folder=self.folder)
        windows = TextWindows(file, self.tokenizer, self.window_length(length), most=count)
        windows.require(needed)
        return windows.ids

    def window_length(self, length: int | None = None) -> int:
        """`length` if the model takes it. By default 512 tokens, or the most that it takes."""
        if length is None:
            return min(512, self.config.positions)
        self._check_length(check_integer("length", length), least=2)
        return length

    def _apply(self, params: PyTree, ids: jax.Array, **options: Any) -> Any:
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError(
                f"ids is {ids.dtype} of shape {ids.shape}. Give token ids as (batch, length)."
            )
        if is_traced(ids):
            # The embedding gives NaN for an id past its end, but would count back from there.
            ids = jnp.where(ids < 0, self.config.vocab, ids.astype(jnp.int32))
        else:
            check_ids(np.asarray(ids), self.config.vocab)
        return self.module.apply({"params": params}, ids, **options)

    def _check_length(self, length: int, least: int = 1) -> None:
        if not least <= length <= self.config.positions:
            raise InputError(
                f"The length is {length:,} tokens, but this model takes {least} to "
                f"{self.config.positions:,}."
            )
