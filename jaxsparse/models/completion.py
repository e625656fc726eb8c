"""From a prompt to text, as fast as a checkpoint's zeros allow."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted
from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.core.selectors import exact
from jaxsparse.models.generation import Decode, stream
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.sparse.accelerate import accelerate
from jaxsparse.sparse.weight import SparseWeight

TOKENS = 64
DTYPES = ("float32", "bfloat16", "float16", "int8")
_LEAST_SPARSITY = 0.05


class Decoder(NamedTuple):
    """A `decode` and its params.

    Attributes:
        sparse: How many weights are stored without their zeros.
        converted: How many others have none to skip, but are stored in the chosen dtype.
    """

    decode: Decode
    params: PyTree
    sparse: int
    converted: int

    def weights_in_words(self, dtype: str | None) -> str:
        """Such as "48 sparse int8 weights and 1 dense int8 weight"."""
        weight = f"{dtype} weight" if dtype else "weight"
        parts = []
        if self.sparse:
            parts.append(counted(self.sparse, f"sparse {weight}"))
        if dtype and self.converted:
            parts.append(counted(self.converted, f"dense {weight}"))
        return " and ".join(parts) or "dense weights"

    def dense_params(self) -> PyTree:
        """The values that it multiplies by, after rounding, as plain params on the host."""

        def on_host(_: str, leaf: Any) -> np.ndarray:
            return np.asarray(leaf.todense() if _is_sparse(leaf) else leaf)

        return map_leaves(on_host, self.params, _is_sparse)


def accelerated(
    model: LanguageModel, params: PyTree, dtype: Any = None, *, dense: bool = False
) -> Decoder:
    """From params on the host, a `decode` that skips their zeros and reads them in `dtype`."""
    leaves = flatten(params)
    matrices = [path for path in leaves if path.endswith("/kernel")]
    if model.config.tied:  # The table is the output layer too.
        matrices.append(f"{model.architecture.embedding}/embedding")
    masks = {}
    if not dense:
        for path in matrices:
            mask = leaves[path] != 0
            if mask.mean() < 1 - _LEAST_SPARSITY:
                masks[path] = mask
    decode: Decode = model.decode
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

    def on_device(_: str, leaf: Any) -> Any:
        return leaf if _is_sparse(leaf) else jnp.asarray(leaf).astype(jnp.float32)

    packed = {path for path, leaf in flatten(params, _is_sparse).items() if _is_sparse(leaf)}
    params = map_leaves(on_device, params, _is_sparse)
    return Decoder(decode, params, len(packed & masks.keys()), len(packed - masks.keys()))


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, SparseWeight)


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
                raise InputError("The prompt is empty, and this model has no token to start with.")
            self._prompt = [model.start_token]
        room = model.config.positions - len(self._prompt)
        self._tokens = tokens or max(min(TOKENS, room), 1)
        if self._tokens > room:
            raise InputError(
                f"The prompt's {len(self._prompt):,} tokens and {self._tokens:,} new ones are more "
                f"than the {model.config.positions:,} that this model takes. Ask for fewer."
            )
        self._model = model
        self._temperature = temperature
        self._seed = seed
        self.ids: list[int] = []
        self.rate: float | None = None

    def run(self, decode: Decode, params: PyTree) -> Iterator[str]:
        """Yields the text piece by piece, starting with the prompt."""
        model = self._model
        cache = model.empty_cache(1, len(self._prompt) + self._tokens)
        key = jax.random.key(self._seed)
        steps = stream(
            decode,
            params,
            [self._prompt],
            cache,
            self._tokens,
            temperature=self._temperature,
            key=key,
        )
        shown = 0
        start = 0.0
        for (token,) in steps:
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
