"""What language models and encoders share: a module, a folder, and the shapes of their params."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.models import architectures
from jaxsparse.models.architectures.base import Architecture, Config, Transformer


@dataclasses.dataclass(frozen=True)
class Model:
    """A model without its params: a `LanguageModel` or an `Encoder`.

    Attributes:
        module: The Flax module.
        folder: Where its config and its tokenizer are.
        stored_dtypes: The dtype that its checkpoint has for each param, by path.
    """

    module: Transformer = dataclasses.field(repr=False)
    folder: Path
    stored_dtypes: Mapping[str, np.dtype] = dataclasses.field(
        default_factory=dict, repr=False, compare=False, kw_only=True
    )

    @property
    def architecture(self) -> Architecture:
        """Its row in the table of families."""
        return architectures.for_module(self.module)

    @property
    def config(self) -> Config:
        """Its sizes, such as `vocab`, `positions`, `width` and `depth`."""
        return self.module.config

    @property
    def param_shapes(self) -> Mapping[str, Shape]:
        """The shape of each param, by path."""
        return _param_shapes(self.module)


AnyModel = TypeVar("AnyModel", bound=Model)


def with_config(model: AnyModel, **changes: Any) -> AnyModel:
    """The same model with these changes to its config."""
    config = dataclasses.replace(model.config, **changes)
    return dataclasses.replace(model, module=model.module.clone(config=config))


def resized(model: AnyModel, params: PyTree) -> AnyModel:
    """The model whose blocks have as many heads and MLP units as these params."""
    shapes = {path: np.shape(leaf) for path, leaf in flatten(params).items()}
    lists_every_block = len(model.config.blocks) in (0, model.config.depth)
    if shapes == model.param_shapes and lists_every_block:
        return model
    for path, shape in model.param_shapes.items():
        if len(shapes.get(path, ())) != len(shape):
            return model  # These are another model's, which `check_params` then says.

    blocks = []
    for index in range(model.config.depth):
        start = model.architecture.block.format(index) + "/"
        own_shapes = {path.removeprefix(start): shape for path, shape in shapes.items()}
        sizes = model.architecture.block_sizes(own_shapes, model.config.head_size)
        if 0 in sizes and not model.architecture.runs_empty_branches:
            raise InputError(
                "A block has lost all its heads or all its MLP units, which config.json cannot "
                "describe. Give prune_channels keep_branches=True, or use js.save_shrunk."
            )
        blocks.append(sizes)
    return with_config(model, blocks=tuple(blocks))


def resized_with_params(model: AnyModel, params: PyTree) -> tuple[AnyModel, PyTree]:
    """The `resized` model, and the params as it takes them. Another model's are refused."""
    model = resized(model, params)
    params = _with_empty_leaves(model, params)
    check_params(model, params)
    return model, params


def _with_empty_leaves(model: Model, params: PyTree) -> PyTree:
    """Of a branch that is gone, `shrink` leaves one entry in each leaf, and the module has none."""

    def emptied(path: str, leaf: Any) -> Any:
        shape = model.param_shapes.get(path, ())
        is_placeholder = 0 in shape and np.size(leaf) == 1
        return leaf.ravel()[:0].reshape(shape) if is_placeholder else leaf

    return map_leaves(emptied, params)


def in_float32(params: PyTree) -> PyTree:
    """The params on the device. They are widened there, so that fewer bytes are transferred."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.float32), params)


def check_params(model: Model, params: PyTree) -> None:
    """Refuses params that are not this model's."""
    leaves = flatten(params)
    for path, shape in model.param_shapes.items():
        if path not in leaves or np.shape(leaves[path]) != shape:
            raise InputError(f"The params need {path!r} with the shape {shape}, as the model has.")


@functools.lru_cache(maxsize=4)
def _param_shapes(module: Transformer) -> dict[str, Shape]:
    variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    return {path: leaf.shape for path, leaf in flatten(variables["params"]).items()}
