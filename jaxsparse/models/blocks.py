"""Running a model one block at a time, whatever its family.

Flax's method interception cuts the model's own code into parts, so no family needs a second
forward pass. Blocks of one size share their compiled code.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from jaxsparse.core.paths import PyTree
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.language_model import LanguageModel

EitherModel = LanguageModel | Encoder


class BlockInput(NamedTuple):
    """The arguments of a block, for one batch.

    Attributes:
        stream: The residual stream, as `(batch, length, width)`.
        others: What every block gets beside it, such as the attention mask.
    """

    stream: jax.Array
    others: tuple[Any, ...]


class Activations(NamedTuple):
    """What went into a module, and what came out."""

    input: jax.Array
    output: jax.Array


def block_modules(model: EitherModel, params: PyTree, batch: Any) -> list[nn.Module]:
    """The module of each block. Those that compute the same function are equal."""
    modules = []

    def record(module: nn.Module, arguments: BlockInput) -> jax.Array:
        modules.append(module.clone(parent=None, name=None))
        return arguments.stream

    # The blocks do not run, so they need no params of their own.
    jax.eval_shape(functools.partial(_outputs_with, record, model), params, batch)
    return modules


@jax.jit(static_argnums=0)
def embed(model: EitherModel, params: PyTree, batch: Any) -> BlockInput:
    """The arguments of the first block."""
    calls = []

    def record(_module: nn.Module, arguments: BlockInput) -> jax.Array:
        calls.append(arguments)
        return arguments.stream

    _outputs_with(record, model, params, batch)
    return calls[0]


@jax.jit(static_argnums=0)
def head(model: EitherModel, params: PyTree, batch: Any, stream: jax.Array) -> jax.Array:
    """The model's logits or embeddings, if its last block gave this stream."""
    return _outputs_with(lambda *_: stream, model, params, batch)


@jax.jit(static_argnums=0)
def run_block(module: nn.Module, params: PyTree, arguments: BlockInput) -> BlockInput:
    """The arguments of the next block."""
    result = module.apply({"params": params}, arguments.stream, *arguments.others)
    return arguments._replace(stream=_stream_of(result))


def activations(module: nn.Module, params: PyTree, arguments: BlockInput) -> dict[str, Activations]:
    """Those of each module in a block, by its path and in order. The block's own path is empty.

    Under `jit`, the block runs only as far as the entries that are used.
    """
    found = {}

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = call(*args, **kwargs)
        if context.method_name == "__call__":
            found["/".join(context.module.path)] = Activations(args[0], _stream_of(result))
        return result

    with nn.intercept_methods(record):
        module.apply({"params": params}, arguments.stream, *arguments.others)
    return found


def _stream_of(result: Any) -> jax.Array:
    """A language model's block also returns its part of the KV cache."""
    return result[0] if isinstance(result, tuple) else result


def _outputs_with(
    replacement: Callable[[nn.Module, BlockInput], jax.Array],
    model: EitherModel,
    params: PyTree,
    batch: Any,
) -> jax.Array:
    """The model's outputs, with a function in the place of each block."""
    blocks = {model.architecture.block.format(index) for index in range(model.config.depth)}

    def replace(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__" or "/".join(context.module.path) not in blocks:
            return call(*args, **kwargs)
        stream = replacement(context.module, BlockInput(args[0], args[1:]))
        return (stream, None) if isinstance(model, LanguageModel) else stream

    with nn.intercept_methods(replace):
        if isinstance(model, Encoder):
            return model.outputs(params, batch)
        return model.logits(params, batch)
