"""From a prompt to text, as fast as a checkpoint's zeros allow."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.core.selectors import exact
from jaxsparse.models.generation import Decode, stream
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.sparse.accelerate import accelerate
from jaxsparse.sparse.weight import SparseWeight

TOKENS = 64
_LEAST_SPARSITY = 0.05


def accelerated(
    model: LanguageModel, params: PyTree, dtype: Any = None, *, dense: bool = False
) -> tuple[Decode, PyTree, int]:
    """From params on the host: a `decode`, its params, and how many of those are sparse."""
    leaves, masks, decode = flatten(params), {}, model.decode
    # A tied table is the output layer too.
    tables = ("wte/embedding", "embed_tokens/embedding") if model.config.tied else ()
    matrices = [path for path in leaves if path.endswith("/kernel") or path in tables]
    if not dense:
        nonzero = ((path, leaves[path] != 0) for path in matrices)
        masks = {path: mask for path, mask in nonzero if mask.mean() < 1 - _LEAST_SPARSITY}
    if masks or dtype:
        example = np.zeros((1, 1), np.int32), model.empty_cache(1, 1), np.int32(0)
        rest = [path for path in matrices if path not in masks]
        decode, params = accelerate(
            model.decode,
            params,
            masks,
            *example,
            dtype=dtype,
            unpruned=exact(rest) if rest else None,
        )

    def is_sparse(leaf: Any) -> bool:
        return isinstance(leaf, SparseWeight)

    def on_device(_: str, leaf: Any) -> Any:
        return leaf if is_sparse(leaf) else jnp.asarray(leaf).astype(jnp.float32)

    count = sum(map(is_sparse, flatten(params, is_sparse).values()))
    return decode, map_leaves(on_device, params, is_sparse), count


class Completion:
    """What a model writes after a prompt, up to a token that ends the text.

    Attributes:
        ids: The new tokens so far.
        rate: Tokens a second since the first, which waits for the prompt and for compilation.
    """

    def __init__(
        self, model: LanguageModel, prompt: str, tokens: int | None, temperature: float, seed: int
    ) -> None:
        self._prompt = model.tokenizer.encode(prompt, special_tokens=True)
        if not self._prompt:
            if model.start_token is None:
                raise ValueError("The prompt is empty, and this model has no token to start with.")
            self._prompt = [model.start_token]
        room = model.config.positions - len(self._prompt)
        self._tokens = tokens or max(min(TOKENS, room), 1)
        if self._tokens > room:
            raise ValueError(
                f"The prompt's {len(self._prompt):,} tokens and {self._tokens:,} new ones are more "
                f"than the {model.config.positions:,} that this model takes. Ask for fewer."
            )
        self._model, self._temperature, self._seed = model, temperature, seed
        self.ids: list[int] = []
        self.rate: float | None = None

    def run(self, decode: Decode, params: PyTree) -> Iterator[str]:
        """Yields the text piece by piece, starting with the prompt."""
        model, key, shown, start = self._model, jax.random.key(self._seed), 0, 0.0
        cache = model.empty_cache(1, len(self._prompt) + self._tokens)
        options: dict[str, Any] = {"temperature": self._temperature, "key": key}
        for (token,) in stream(decode, params, [self._prompt], cache, self._tokens, **options):
            if self.ids:
                self.rate = len(self.ids) / (time.perf_counter() - start)
            else:
                start = time.perf_counter()
            self.ids.append(int(token))
            if token in model.stop_tokens:
                break
            # All is decoded each time, since one letter may take several tokens.
            text = model.tokenizer.decode(self._prompt + self.ids).rstrip("\ufffd")
            yield text[shown:]
            shown = max(shown, len(text))
        words = [token for token in self.ids if token not in model.stop_tokens]
        yield model.tokenizer.decode(self._prompt + words)[shown:]
