"""A classifier, a cross-encoder or an embedder as plain functions of its params."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.sharding import is_traced
from jaxsparse.models import encoder_tokenizer, sentence_modules, tasks
from jaxsparse.models.architectures import bert
from jaxsparse.models.encoder_tokenizer import Encoded, EncoderTokenizer
from jaxsparse.models.model import Model
from jaxsparse.storage.huggingface import read_config

Batch = Mapping[str, Any]
"""An int32 array `(batch, length)` under each of a model's `input_names`, padded on the right."""


class BlockParams(NamedTuple):
    """The params of each layer of a block: `kernel` and `bias`, or a norm's `scale` and `bias`."""

    query: PyTree
    key: PyTree
    value: PyTree
    attention_output: PyTree
    attention_norm: PyTree
    up: PyTree
    down: PyTree
    mlp_norm: PyTree


@dataclasses.dataclass(frozen=True)
class Encoder(Model):
    """A BERT, DistilBERT, RoBERTa or XLM-R without its params, from `load`.

    Its method `outputs` is the `fn` that other functions take.

    Attributes:
        module: The Flax module.
        folder: Where its config and its tokenizer are.
        stored_dtypes: The dtype that its checkpoint has for each param, by path.

    Example:
        >>> model, params = js.models.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        >>> batch = model.tokenize(["a good film", "dull"])
        >>> model.labels, model.outputs(params, batch).shape
        (('NEGATIVE', 'POSITIVE'), (2, 2))
    """  # noqa: E501

    module: bert.EncoderModule = dataclasses.field(repr=False)

    @property
    def config(self) -> bert.Config:
        """Its sizes, such as `width` and `depth`, with its `pooling` and the layers of its head."""
        return self.module.config

    @property
    def task(self) -> str:
        """One of "classification", which includes cross-encoders, "tokens" and "embedding"."""
        return self.config.task

    @property
    def head(self) -> list[str]:
        """Selects the layers after the last block. They are small, and usually left dense."""
        return [layer.name for layer in self.config.head]

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The name of each logit. An embedder has none."""
        return () if self.task == "embedding" else tasks.read_labels(read_config(self.folder))

    @functools.cached_property
    def loss(self) -> Literal["kl", "mse"]:
        """How to compare outputs: "kl" for classes under a softmax, and otherwise "mse"."""
        return tasks.read_loss(self.config, read_config(self.folder))

    @functools.cached_property
    def input_names(self) -> tuple[str, ...]:
        """The keys of a batch: ids, the attention mask, and token types if the model gets any."""
        _, settings = encoder_tokenizer.read_settings(self.folder)
        gives_types = "token_type_ids" in (settings.get("model_input_names") or ())
        if gives_types and self.config.token_types:
            return ("input_ids", "attention_mask", "token_type_ids")
        return ("input_ids", "attention_mask")

    @functools.cached_property
    def max_length(self) -> int:
        """The number of tokens to which a text or a pair is cut."""
        _, settings = encoder_tokenizer.read_settings(self.folder)
        limit = self._text_settings.max_length or settings.get("model_max_length")
        if isinstance(limit, int | float) and 0 < limit < self.config.positions:
            return int(limit)
        return self.config.positions

    def outputs(self, params: PyTree, batch: Batch) -> jax.Array:
        """Logits `(batch, labels)` or `(batch, length, labels)`, or embeddings `(batch, features)`.

        Logits are those of `transformers`, before any softmax or a cross-encoder's sigmoid.
        Embeddings are those of sentence-transformers' `encode`.
        """
        self._check_batch(batch)
        ids = _within(batch, "input_ids", self.config.vocab)
        types = None
        if "token_type_ids" in self.input_names:
            types = _within(batch, "token_type_ids", self.config.token_types)
        outputs: Any = self.module.apply({"params": params}, ids, batch["attention_mask"], types)
        return outputs

    def tokenize(
        self, texts: Sequence[str], pairs: Sequence[str | None] | None = None
    ) -> dict[str, np.ndarray]:
        """The batch for some texts, or for each text with its pair."""
        if isinstance(texts, str) or isinstance(pairs, str):
            raise InputError("tokenize takes lists of texts. Put a single text in a list.")
        if pairs is None:
            pairs = [None] * len(texts)
        if len(pairs) != len(texts):
            raise InputError(f"texts has {len(texts)} items, but pairs has {len(pairs)}.")
        return self.pad([self.encode(text, pair) for text, pair in zip(texts, pairs, strict=True)])

    def encode(self, text: str, pair: str | None = None) -> Encoded:
        """The `ids` and `type_ids` of one example, and whether it was `truncated`."""
        if not isinstance(text, str) or not isinstance(pair, str | None):
            wrong = pair if isinstance(text, str) else text
            raise InputError(f"A text must be a string, but one is a {type(wrong).__name__}.")
        encoded = self._tokenizer.encode(self._text_settings.prompt + text, pair)
        has_types = "token_type_ids" in self.input_names
        if has_types and max(encoded.type_ids, default=0) >= self.config.token_types:
            raise InputError("This model takes no pairs, since its type_vocab_size is 1.")
        return encoded

    def pad(self, encoded: Sequence[Encoded], length: int | None = None) -> dict[str, np.ndarray]:
        """The batch for some results of `encode`, padded to `length` or to the longest."""
        if not encoded:
            raise InputError("A batch needs at least one example, and there is none.")
        longest = max(len(each.ids) for each in encoded)
        length = longest if length is None else check_integer("length", length)
        if length < longest:
            raise InputError(f"length is {length}, but an example has {longest} tokens.")

        shape = (len(encoded), length)
        batch = {
            "input_ids": np.full(shape, self.config.pad_token, np.int32),
            "attention_mask": np.zeros(shape, np.int32),
            "token_type_ids": np.zeros(shape, np.int32),
        }
        for row, example in enumerate(encoded):
            count = len(example.ids)
            batch["input_ids"][row, :count] = example.ids
            batch["attention_mask"][row, :count] = 1
            batch["token_type_ids"][row, :count] = example.type_ids
        return {name: batch[name] for name in self.input_names}

    def block_params(self, params: PyTree, index: int) -> BlockParams:
        """The layers of one block, under the same names in every family."""
        names = self.module.names
        block = params[names.block.format(index)]
        return BlockParams(*(block[getattr(names, role)] for role in BlockParams._fields))

    @functools.cached_property
    def _text_settings(self) -> sentence_modules.TextSettings:
        return sentence_modules.read_text_settings(self.folder)

    @functools.cached_property
    def _tokenizer(self) -> EncoderTokenizer:
        lower_case = self._text_settings.lower_case
        return EncoderTokenizer(self.folder, self.config.vocab, self.max_length, lower_case)

    def _check_batch(self, batch: Batch) -> None:
        if not isinstance(batch, Mapping) or any(name not in batch for name in self.input_names):
            names = ", ".join(self.input_names)
            raise InputError(f"The batch must be a dict with {names}, as model.tokenize gives.")
        shape = batch["input_ids"].shape
        for name in self.input_names:
            array = batch[name]
            if array.ndim != 2 or array.shape != shape or array.dtype.kind not in "biu":
                raise InputError(
                    f"{name} is {array.dtype} of shape {array.shape}. Give every input as integers "
                    "of the same shape, (batch, length)."
                )
        if not 1 <= shape[1] <= self.config.positions:
            raise InputError(
                f"The length is {shape[1]:,} tokens, but this model takes 1 to "
                f"{self.config.positions:,}."
            )


def refuse_encoder(model: Any, action: str) -> None:
    """Refuses an encoder, or a method of one, for an `action` that needs a language model."""
    if isinstance(getattr(model, "__self__", model), Encoder):
        raise InputError(
            f"{action} needs a language model, but this is an encoder, which predicts no next "
            "token. Run it with model.outputs, or measure it with `jaxsparse eval`."
        )


def _within(batch: Batch, name: str, rows: int) -> Any:
    """Ids for an embedding of so many rows. Others are an error, or give NaN under `jit`."""
    ids = batch[name]
    if is_traced(ids):
        # The embedding gives NaN for an id past its end, but would count back from there.
        return jnp.where(ids < 0, rows, ids.astype(jnp.int32))
    values = np.asarray(ids)
    outside = values[(values < 0) | (values >= rows)]
    if outside.size:
        raise InputError(
            f"{name} has {outside[0]}, but the model takes 0 to {rows - 1}. Make the batch with "
            "model.tokenize."
        )
    return ids
