"""What `adagrad` refuses: options, alone and together, and gradients that do not fit them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_number
from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import nearest
from jaxsparse.embedding.rows import RowGrad, as_padding_id, checked
from jaxsparse.embedding.steps import Settings
from jaxsparse.embedding.tables import row_shape

_INJECTED = "Under optax.inject_hyperparams, list it in static_args."


def make_settings(
    *, eps: Any, decay: Any, weight_decay: Any, lars: Any, padding_id: Any, dedup: str | None
) -> Settings:
    """Checks the options. Those that are off become None, and the rate is left to each step."""
    check_number("eps", eps)
    check_number("decay", decay, most=1)
    check_number("weight_decay", weight_decay)
    if lars is not None:
        check_number("lars", lars)
    if dedup not in ("sum", "mean", None):
        raise ValueError(
            f"dedup is {dedup!r}. Pass 'sum', 'mean', or None to step once per repeat."
        )
    decay = None if _is_surely(decay, 1) else decay
    weight_decay = None if _is_surely(weight_decay, 0) else weight_decay
    if lars is not None and weight_decay is not None:
        raise ValueError(
            "lars and weight_decay do not combine: the LARS factor is made from the gradient "
            f"without the decay. Leave weight_decay at 0, or drop lars. {_INJECTED}"
        )
    return Settings(None, eps, decay, weight_decay, lars, as_padding_id(padding_id), dedup)


def check_paths(given: Mapping[str, Any], accumulators: Mapping[str, Any], what: str) -> None:
    """Requires exactly the leaves that are trained."""
    for path in given:
        if path not in accumulators:
            raise ValueError(
                f"The {what} have a leaf {path!r}, but `init` was given no real floating-point "
                f"parameter there. {nearest(path, accumulators)}"
            )
    for path in accumulators:
        if path not in given:
            raise ValueError(
                f"The {what} have no leaf {path!r}. They need the structure of the params that "
                "`init` was given."
            )


def checked_gradient(
    settings: Settings, path: str, grad: Any, weight: Any, accumulator: jax.Array
) -> RowGrad | jax.Array:
    """A leaf's gradient as arrays, if it suits the leaf and the options."""
    shape = _leaf_shape(path, grad, weight, accumulator)
    if isinstance(grad, RowGrad):
        _check_options_for_rows(settings, path)
        return checked(grad, shape, path)
    if jnp.shape(grad) != shape:
        raise ValueError(
            f"The gradient of {path!r} has shape {jnp.shape(grad)}, but the parameter has shape "
            f"{shape}. A gradient for some of its rows is a js.embedding.RowGrad(ids, values)."
        )
    if accumulator.shape != shape:
        raise ValueError(
            f"row_wise is for tables with a RowGrad, but {path!r} has a dense gradient. Select "
            "only the tables, as in row_wise='embedding', or give this leaf a RowGrad."
        )
    return jnp.asarray(grad)


def _leaf_shape(path: str, grad: Any, weight: Any, accumulator: jax.Array) -> Shape:
    """Without params, only the gradient says how wide the rows of a row-wise table are."""
    held = accumulator.shape
    if weight is None:
        by_rows = isinstance(grad, RowGrad)
        row = np.shape(grad.values)[np.ndim(grad.ids) :] if by_rows else np.shape(grad)[1:]
        return held[:1] + row if held[1:] == (1,) * len(row) else held
    if held not in (np.shape(weight), row_shape(weight)):
        raise ValueError(
            f"The parameter {path!r} has shape {np.shape(weight)}, but its accumulator has shape "
            f"{held}. Make the state from these params with `init`."
        )
    return np.shape(weight)


def _check_options_for_rows(settings: Settings, path: str) -> None:
    """Refuses the options that need every row of a table at every step."""
    elsewhere = "give this leaf a dense gradient, or its own optimizer with js.embedding.partition"
    if settings.decay is not None:
        raise ValueError(
            f"decay must be 1 for {path!r}, whose gradient is a RowGrad: it shrinks the "
            f"accumulator of every row at every step. Leave it at 1, {elsewhere}. {_INJECTED}"
        )
    if settings.lars is not None:
        raise ValueError(
            f"lars does not apply to {path!r}, whose gradient is a RowGrad: it takes the norm of "
            f"the whole table at every step. Drop it, {elsewhere}."
        )


def _is_surely(value: Any, number: float) -> bool:
    return not isinstance(value, jax.core.Tracer) and float(value) == number
