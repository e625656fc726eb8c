"""Refusing optimizers that need a weight's matrix, which sparse form never builds."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core, source_info_util

from jaxsparse.core.paths import map_leaves

# A stand-in's sides: long enough for Adafactor to factor, and primes that no real leaf has.
_ROWS = 131
_COLUMNS = 137

_NAMES = {"FactoredState": "Adafactor", "MuonState": "Muon", "ScaleBySM3State": "SM3"}


def refuse_matrix_optimizers(
    optimizer: optax.GradientTransformation, values: Any, paths: Collection[str]
) -> None:
    """Raises if the optimizer works along the rows or columns of the leaves at `paths`.

    It traces an update of stand-ins, so it also finds optimizers that it has never heard of.
    """

    def stand_in(path: str, leaf: Any) -> jax.ShapeDtypeStruct:
        shape = jnp.shape(leaf)
        if path in paths:
            shape = (*[1] * (len(shape) - 2), _ROWS, _COLUMNS)
        return jax.ShapeDtypeStruct(shape, jnp.result_type(leaf))

    def one_step(params: Any) -> Any:
        state = optimizer.init(params)
        # The extra arguments that optax's own optimizers ask for.
        extra = {"value": jnp.zeros(()), "grad": params, "value_fn": _some_loss}
        return optimizer.update(params, state, params, **extra)

    params = map_leaves(stand_in, values)
    state = jax.eval_shape(optimizer.init, params)
    try:
        program = jax.make_jaxpr(one_step)(params).jaxpr
    except TypeError:  # It needs other arguments, so only what its state shows can be checked.
        program = jax.make_jaxpr(optimizer.init)(params).jaxpr
    place = next(_steps_along_axes(program), None)
    known = _known_optimizers(state)
    if place is None and not known and not any(map(_is_one_side, jax.tree.leaves(state))):
        return
    name = known[0] if known else f"The optimizer (at {place})" if place else "The optimizer"
    raise ValueError(
        f"{name} works along a weight's rows and columns, but in sparse form "
        f"{next(iter(paths))!r} is only a list of its kept values. Use an optimizer that treats "
        "each weight alike, such as Adam, AdamW, Lion, LAMB or SGD; give this one only the dense "
        "leaves, with optax.partition; or train with masks: js.sparsify(optimizer, masks)."
    )


def _some_loss(params: Any, **_: Any) -> jax.Array:
    return optax.tree.sum(params).astype(float)


def _is_one_side(array: Any) -> bool:
    """Whether an array goes with the rows of a stand-in, or its columns, and not with both."""
    shape = getattr(array, "shape", ())
    return (_ROWS in shape) != (_COLUMNS in shape)


def _steps_along_axes(jaxpr: core.Jaxpr) -> Iterator[str]:
    """The lines that make something of one side from a stand-in, as a row's norm or W Wᵀ does."""
    for eqn in jaxpr.eqns:
        shapes = [getattr(var.aval, "shape", ()) for var in eqn.invars]
        reads_stand_in = any(_ROWS in shape and _COLUMNS in shape for shape in shapes)
        if reads_stand_in and any(_is_one_side(var.aval) for var in eqn.outvars):
            yield source_info_util.summarize(eqn.source_info)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _steps_along_axes(inner)


def _known_optimizers(state: Any) -> list[str]:
    """Those of `_NAMES` that have state for a stand-in, even if they would not factor it."""

    def is_known(node: Any) -> bool:
        return type(node).__name__ in _NAMES

    names = []
    for node in filter(is_known, jax.tree.leaves(state, is_leaf=is_known)):
        if any(_ROWS in leaf.shape for leaf in jax.tree.leaves(node)):
            names.append(_NAMES[type(node).__name__])
    return names
