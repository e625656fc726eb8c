"""Makes `flax.serialization` and `jax.export` take weights in sparse form."""

import json
from typing import Any

import flax.serialization
import jax
import numpy as np

from jaxsparse.core.stored_sparse import DenseAxes
from jaxsparse.training.sparse_form.weights import VERSION, Grid, MaskedWeight, TrainableWeight


def _to_state_dict(weight: Any) -> dict[str, Any]:
    return {name: getattr(weight, name) for name in ("values", *weight.INTEGER_FIELDS)}


def _from_state_dict(like: Any, state: dict[str, Any]) -> Any:
    """Flax itself compares no shapes, and arrays of other sizes would be another model."""
    wanted = {name: np.shape(array) for name, array in _to_state_dict(like).items()}
    found = {name: np.shape(array) for name, array in state.items()}
    if found != wanted:
        raise ValueError(
            f"The checkpoint has the arrays {found} at {flax.serialization.current_path()}, but "
            f"this {type(like).__name__} has {wanted}. Restore it into params that were made as "
            "those of its run were."
        )
    weight = like.replace(**state)
    weight.check_header()
    return weight


def _static_to_bytes(static: tuple[Any, ...]) -> bytes:
    return json.dumps(static).encode()


def _trainable_from_bytes(data: bytes) -> tuple[Grid, DenseAxes]:
    (inputs, outputs, block, per_output, candidates), dense_axes = json.loads(data)
    grid = Grid(inputs, outputs, tuple(block), per_output, candidates)
    return grid, DenseAxes.from_lists(*dense_axes)


def _masked_from_bytes(data: bytes) -> tuple[DenseAxes | None, tuple[int, ...]]:
    dense_axes, block = json.loads(data)
    return None if dense_axes is None else DenseAxes.from_lists(*dense_axes), tuple(block)


for _kind, _from_bytes in (
    (TrainableWeight, _trainable_from_bytes),
    (MaskedWeight, _masked_from_bytes),
):
    flax.serialization.register_serialization_state(_kind, _to_state_dict, _from_state_dict)
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"jaxsparse.{_kind.__name__}.{VERSION}",
        serialize_auxdata=_static_to_bytes,
        deserialize_auxdata=_from_bytes,
    )
