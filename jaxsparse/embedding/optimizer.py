"""Adagrad as an optax transformation that takes row gradients and masks."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse.core.checks import check_number
from jaxsparse.core.dtypes import is_floating, wide_dtype
from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree, flatten, map_leaves, nearest, replace_leaves
from jaxsparse.core.selectors import Selector, match, selected_paths
from jaxsparse.core.sharding import is_traced, place_like, sharding_of
from jaxsparse.embedding.masks import (
    MaskSource,
    check_source,
    initial_masks,
    is_column,
    prune_accumulators,
    prune_tables_if,
)
from jaxsparse.embedding.rows import (
    RowGrad,
    as_padding_id,
    checked_rows,
    row_shape,
)
from jaxsparse.embedding.state import AdagradState
from jaxsparse.embedding.update_rule import AdagradOptions, dense_step, row_step
from jaxsparse.embedding.updates import is_rows
from jaxsparse.training.state import NOT_A_PARAM, is_placeholder, visible

_INJECTED = "Under optax.inject_hyperparams, list it in static_args."


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    masks: MaskSource = None,
    eps: float = 1e-4,
    decay: float = 1.0,
    row_wise: "bool | Selector" = False,
    dedup: Literal["sum", "mean"] | None = "sum",
    lars: float | None = None,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    padding_id: int | None = None,
    names: Mapping[str, str] | Iterable[str] | str | None = None,
    kind: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad whose steps cost as much as the batch, however large the tables are.

        g = grad + weight_decay · w
        h = decay · h + g²                       (row-wise: h + the mean of g² over the row)
        w = w − learning_rate · g / (√h + eps)

    This is the method of Duchi, Hazan and Singer (2011), with the options of Caffe2's
    `AdagradOptimizer`. A leaf's gradient is an array, or a `RowGrad`, which steps only the rows
    that it names. Pruned weights and their element-wise accumulators are exactly zero. The first
    step, and the first after each `js.set_masks`, also prunes the rows that are not looked up.

    Args:
        learning_rate: A number, or a schedule of the step, counted from 0.
        masks: `{path: bool array}`, each with the shape of its leaf or `(rows, 1)`; or the path of
            a mask store, which `init` reads.
        eps: Added outside the square root.
        decay: The share of the accumulator that each step keeps. Dense gradients only.
        row_wise: One accumulator for each row: True for every leaf, or a selector of the tables.
            Row gradients only.
        dedup: How the repeats of an id are merged: `"sum"`, `"mean"`, or None to step once for
            each, in order.
        lars: Multiplies each leaf's rate by `1 / (‖grad‖ / ‖w‖ + lars)`, after You, Gitman and
            Ginsburg (2017), arXiv:1708.03888. Dense gradients only, and without weight decay.
        weight_decay: An L2 term. With a `RowGrad` it reaches only the rows that are named.
        initial_accumulator_value: Where `h` starts.
        padding_id: An id that every `RowGrad` drops, as it does negative ones.
        names: The masks to read from the store: a dict from each path to its name there, or
            names that are paths. By default all of them.
        kind: The store's format, if its extension does not say.

    Returns:
        A transformation. Its `update` needs `params` for masks, `lars` and `weight_decay`.

    Example:
        >>> params = {"table": jnp.ones((3, 2))}
        >>> tx = js.embedding.adagrad(0.5, eps=0.0, masks={"table": jnp.eye(3, 2, dtype=bool)})
        >>> grads = {"table": js.embedding.RowGrad(jnp.array([0, 0]), jnp.ones((2, 2)))}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> js.embedding.apply_updates(params, updates)["table"].tolist()
        [[0.5, 0.0], [0.0, 1.0], [0.0, 0.0]]
    """
    if not callable(learning_rate):
        check_number("learning_rate", learning_rate)
    check_number("initial_accumulator_value", initial_accumulator_value)
    check_source(masks, names, kind)
    check_number("eps", eps)
    check_number("decay", decay, most=1)
    check_number("weight_decay", weight_decay)
    if lars is not None:
        check_number("lars", lars)
    if dedup not in ("sum", "mean", None):
        raise ValueError(
            f"dedup is {dedup!r}. Pass 'sum', 'mean', or None to step once per repeat."
        )
    l2 = _unless(0, weight_decay)
    if lars is not None and l2 is not None:
        raise ValueError(
            "lars and weight_decay do not combine: the LARS factor is made from the gradient "
            f"without the decay. Leave weight_decay at 0, or drop lars. {_INJECTED}"
        )
    settings = AdagradOptions(
        None, eps, _unless(1, decay), l2, lars, as_padding_id(padding_id), dedup
    )
    by_row = row_wise if isinstance(row_wise, bool) else match(row_wise)

    def rate_at(step: jax.Array) -> jax.Array:
        return jnp.asarray(learning_rate(step) if callable(learning_rate) else learning_rate, float)

    def init(params: optax.Params) -> AdagradState:
        step, out_of_range = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        changed, last_eps = jnp.ones((), bool), jnp.array(eps, float)
        if is_placeholder(params):
            return AdagradState(
                step, params, NOT_A_PARAM, changed, out_of_range, NOT_A_PARAM, last_eps
            )
        accumulators = _new_accumulators(params, by_row, initial_accumulator_value)
        held = initial_masks(masks, names, kind, params)
        if _unless(0, initial_accumulator_value) is not None:
            accumulators = prune_accumulators(accumulators, held)
        rates = {path: jnp.copy(rate_at(step)) for path in flatten(accumulators)}
        scalars = AdagradState(step, None, None, changed, out_of_range, rates, last_eps)
        if not is_traced(params) and (split := list(filter(_has_mesh, flatten(params).values()))):
            # Where a step leaves them, so that the second step does not compile again.
            scalars = jax.tree.map(lambda scalar: place_like(scalar, split[0]), scalars)
        return scalars._replace(accumulators=accumulators, masks=held)

    def update(
        grads: optax.Updates, state: AdagradState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, AdagradState]:
        now = dataclasses.replace(settings, rate=rate_at(state.adagrad_step))
        return _update(now, grads, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def partition(
    tables: Selector, for_tables: optax.GradientTransformation, rest: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`optax.partition` in two, for gradients that hold `RowGrad`s.

    Args:
        tables: Selects the leaves for `for_tables`.
        for_tables: Their optimizer, from `js.embedding.adagrad`.
        rest: Any optax optimizer, for the other leaves. It never sees a `RowGrad`.

    Returns:
        A transformation whose `update` needs `params`.

    Example:
        >>> tx = js.embedding.partition("table", js.embedding.adagrad(1.0, eps=0.0), optax.sgd(0.5))
        >>> params = {"table": jnp.zeros((2, 1)), "bias": jnp.zeros(1)}
        >>> grads = {"table": js.embedding.RowGrad(1, jnp.ones(1)), "bias": jnp.ones(1)}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> jax.tree.map(lambda a: a.tolist(), js.embedding.apply_updates(params, updates))
        {'bias': [-0.5], 'table': [[0.0], [-1.0]]}
    """
    is_table = match(tables)

    def split(params: PyTree) -> optax.GradientTransformationExtraArgs:
        labels = map_leaves(lambda *leaf: "tables" if is_table(*leaf) else "rest", params)
        return optax.partition({"tables": for_tables, "rest": rest}, lambda _: labels)

    def init(params: optax.Params) -> optax.OptState:
        if not is_placeholder(params):
            selected_paths(params, is_table, "tables")
        return split(params).init(params)

    def update(
        grads: optax.Updates, state: optax.OptState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        leaves = flatten(_required(params, "partition selects the tables among them"))
        for path, grad in flatten(grads, is_rows).items():
            if is_rows(grad) and not is_table(path, leaves.get(path)):
                raise ValueError(
                    f"The gradient of {path!r} is a RowGrad, but tables={is_table!r} does not "
                    "select it, and an ordinary optimizer cannot take it. Add it to `tables`."
                )
        return split(params).update(grads, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def _new_accumulators(params: PyTree, row_wise: "bool | Selector", start: float) -> PyTree:
    chosen = () if isinstance(row_wise, bool) else selected_paths(params, row_wise, "row_wise")

    def new(path: str, leaf: Any) -> jax.Array | None:
        leaf = jnp.asarray(leaf) if isinstance(leaf, float) else leaf
        if not is_floating(getattr(leaf, "dtype", int)):
            return None
        shape = row_shape(leaf) if row_wise is True or path in chosen else leaf.shape
        dtype = jax.dtypes.canonicalize_dtype(wide_dtype(leaf))
        # Made in its shards at once, since it may not fit one device.
        device = sharding_of(leaf) if isinstance(leaf, jax.Array) and shape == leaf.shape else None
        return place_like(jnp.full(shape, start, dtype, device=device), leaf)

    return map_leaves(new, params)


def _update(
    settings: AdagradOptions, grads: PyTree, state: AdagradState, params: PyTree
) -> tuple[PyTree, AdagradState]:
    gradients, accumulators = flatten(grads, is_rows), flatten(state.accumulators)
    masks: dict[str, Any] = visible(state.masks)
    if masks or settings.lars is not None or settings.weight_decay is not None:
        _required(params, "masks, lars and weight_decay depend on them")
    weights = flatten(params)
    _check_paths(gradients, accumulators, "gradients")
    if params is not None:
        _check_paths({p: w for p, w in weights.items() if p in gradients}, accumulators, "params")

    updates, rates, out_of_range = {}, {}, state.out_of_range
    for path, grad in gradients.items():
        weight, accumulator, mask = weights.get(path), accumulators[path], masks.get(path)
        grad = _checked_gradient(settings, path, grad, weight, accumulator)
        if isinstance(grad, RowGrad):
            updates[path], accumulators[path], dropped = row_step(
                settings, grad, weight, accumulator, mask, state.mask_changed
            )
            out_of_range += jnp.minimum(dropped, jnp.iinfo(jnp.int32).max - out_of_range)
            rate = jnp.copy(settings.rate)
        else:
            updates[path], accumulators[path], rate = dense_step(
                settings, grad, weight, accumulator, mask
            )
        rates[path] = rate.astype(state.last_rates[path].dtype)
    if narrow := {p: m for p, m in masks.items() if is_rows(updates[p]) and is_column(weights[p])}:
        accumulators |= prune_tables_if(state.mask_changed, accumulators, narrow)
    return map_leaves(lambda path, _: updates[path], grads, is_rows), AdagradState(
        adagrad_step=optax.safe_increment(state.adagrad_step),
        accumulators=replace_leaves(state.accumulators, accumulators),
        masks=state.masks,
        mask_changed=jnp.zeros_like(state.mask_changed),
        out_of_range=out_of_range,
        last_rates=rates,
        last_eps=jnp.full_like(state.last_eps, settings.eps),
    )


def _has_mesh(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)


def _required(params: PyTree, why: str) -> PyTree:
    if params is None:
        raise ValueError(f"update needs the params: {why}. Call tx.update(grads, state, params).")
    return params


def _check_paths(given: Mapping[str, Any], accumulators: Mapping[str, Any], what: str) -> None:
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


def _checked_gradient(
    settings: AdagradOptions, path: str, grad: Any, weight: Any, accumulator: jax.Array
) -> RowGrad | jax.Array:
    """A leaf's gradient as arrays, if it suits the leaf and the options."""
    shape = _leaf_shape(path, grad, weight, accumulator)
    if isinstance(grad, RowGrad):
        _check_options_for_rows(settings, path)
        return checked_rows(grad, shape, path)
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


def _check_options_for_rows(settings: AdagradOptions, path: str) -> None:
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


def _unless(off: float, value: Any) -> Any:
    """The value of an option, or None if it is known to be off."""
    return value if is_traced(value) or float(value) != off else None
