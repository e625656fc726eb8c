"""What a sparse-training method is, and the parts that the built-in ones share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike

from jaxsparse.core.checks import check_integer, check_key
from jaxsparse.core.paths import flatten
from jaxsparse.core.sharding import is_traced, place_like, where_like
from jaxsparse.masks.apply import Masks, require_flat, validate_masks
from jaxsparse.masks.budgets import Ramp
from jaxsparse.masks.make import plan_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec, as_rules
from jaxsparse.masks.scores import as_score
from jaxsparse.training.state import AnyMask, check_replacement, masks_in_scope, store_like

Arrays = dict[str, jax.Array]
"""Arrays by path."""


def _ignore(flag: ArrayLike) -> None:
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """What a method sees of one call of `update`.

    Attributes:
        step: The number of earlier calls that were not postponed, a traced int32.
        params: The whole tree, before this step's update.
        weights: The leaves that have masks, by path.
        grads: Their gradients, pruned entries included.
        memory: The method's own state.
        registry: The registry that `sparsify` was built with.
        stored: The masks as the state holds them; read `masks` instead.
        postpone: For an `advance` of your own. Called with a true value, it keeps this step from
            counting, so that the next call has the same `step`.
    """

    step: jax.Array
    params: Any
    weights: Arrays
    grads: Arrays
    memory: Any
    registry: Registry
    stored: dict[str, AnyMask]
    postpone: Callable[[ArrayLike], None] = dataclasses.field(default=_ignore, repr=False)

    @property
    def masks(self) -> Arrays:
        """The current masks."""
        # Unpacked at each use, so that a refresh that is not due unpacks nothing.
        return {path: unpack(mask) for path, mask in self.stored.items()}

    def store(self, masks: Masks) -> dict[str, AnyMask]:
        """New masks in the state's form."""
        check_replacement(masks, self.stored, "The method's refresh returned")
        return {path: store_like(masks[path], old) for path, old in self.stored.items()}


class StepResult(NamedTuple):
    """What `Method.advance` returns.

    Attributes:
        updates: For each leaf that has a mask, what `optax.apply_updates` is to add.
        stored: The next masks in the state's form, as `Snapshot.store` gives them.
        memory: The method's next state.
    """

    updates: Arrays
    stored: Mapping[str, AnyMask]
    memory: Any


Optimize = Callable[[Arrays, Arrays, Masks], Arrays]
"""The inner optimizer: (weights, gradients, masks outside which it resets) to updates."""


class Method:
    """A sparse-training method: which masks to start with, when to change them, and how.

    A subclass defines `init_masks`, `due` and `refresh`; one that keeps state of its own adds
    `init_memory` and `remember`. All are traced, so they must be jittable. `sparsify` does the
    rest: masked gradients, exact zeros, reset moments, packing and sharding. If `refresh` or
    `remember` reads a gradient that is not finite, its result is dropped, and the refresh is tried
    again in the next step.

    Example:
        >>> class Cut(js.Method):
        ...     '''Drops the weights below 0.5 at step 0.'''
        ...     def init_masks(self, params, registry):
        ...         return {"w": jnp.ones(params["w"].shape, bool)}
        ...     def due(self, step):
        ...         return step == 0
        ...     def refresh(self, now):
        ...         return {path: abs(w) >= 0.5 for path, w in now.weights.items()}
        >>> params = {"w": jnp.array([0.25, 2.0])}
        >>> tx = js.sparsify(optax.sgd(1.0), Cut())
        >>> updates, _ = tx.update({"w": jnp.ones(2)}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"].tolist()
        [0.0, 1.0]
    """

    _ranks_pruned: ClassVar[bool] = True
    """Whether the gradients of pruned weights can sway a refresh."""

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        """The first masks. Their paths are the leaves that the method may ever prune."""
        raise NotImplementedError(f"{type(self).__name__} must define init_masks.")

    def due(self, step: jax.Array) -> ArrayLike:
        """Whether this step begins with a refresh."""
        raise NotImplementedError(f"{type(self).__name__} must define due.")

    def refresh(self, now: Snapshot) -> Masks:
        """The new masks, for every path. Runs only in the steps that are due."""
        raise NotImplementedError(f"{type(self).__name__} must define refresh.")

    def init_memory(self, weights: Arrays) -> Any:
        """The method's own state, a tree of arrays, from the leaves that have masks."""
        return None

    def remember(self, now: Snapshot) -> Any:
        """The method's next state. Runs in every step, before `refresh`, which sees the result."""
        return now.memory

    def advance(self, now: Snapshot, optimize: Optimize) -> StepResult:
        """One whole step: refresh if due, then train the subnetwork.

        Only a method whose optimizer must see something else, as STE's must, overrides this.
        """
        if jax.tree.leaves(now.memory):
            memory, _ = if_finite(self.remember, now, now.memory)
        else:
            memory = self.remember(now)
        now = dataclasses.replace(now, memory=memory)
        stored = self._refresh_if_due(now)
        return StepResult(train_subnetwork(now, optimize, stored), stored, memory)

    def _refresh_if_due(self, now: Snapshot) -> dict[str, AnyMask]:
        """This step's masks, under one conditional: each makes a GPU wait for the host."""

        def refresh(now: Snapshot) -> dict[str, AnyMask]:
            return now.store(self.refresh(now))

        stored, failed = if_due(
            self.due(now.step),
            lambda: if_finite(refresh, now, now.stored, at_pruned=self._ranks_pruned),
            (now.stored, False),
        )
        now.postpone(failed)
        return stored


class FromSpec(Method):
    """A method that prunes to a spec. A subclass is a frozen dataclass with these fields."""

    spec: Spec
    key: Any
    prior: Masks | None

    _ranks_pruned = False

    def __post_init__(self) -> None:
        if self.prior is not None:
            require_flat(self.prior, what="prior mask")
            object.__setattr__(self, "prior", dict(self.prior))
        keyed = [rule for rule in as_rules(self.spec) if as_score(rule.score).needs_key]
        check_key(self.key, f"The score of {keyed[0]}" if keyed else None)
        if isinstance(self.spec, list):
            object.__setattr__(self, "spec", tuple(self.spec))  # Hashable.

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        leaves, plan = flatten(params), make_plan(params, self.spec, registry)
        prior = self.prior or {}
        validate_masks(masks_in_scope(prior, params), params, what="prior mask")
        return {path: jnp.ones_like(leaves[path], bool) for path in plan.targets} | prior

    def _prior_for(self, weights: Arrays) -> Masks:
        """The prior masks of these leaves, for a method that keeps them in its memory."""
        prior = {path: unpack(mask) for path, mask in (self.prior or {}).items() if path in weights}
        return {path: jnp.asarray(place_like(mask, weights[path])) for path, mask in prior.items()}

    def _plan(self, now: Snapshot) -> Plan:
        """The plan that `init` made. It follows from paths and shapes, so no state holds it."""
        plan = make_plan(now.params, self.spec, now.registry, warn=False)
        expected = plan.targets.keys() | masks_in_scope(self.prior or {}, now.params).keys()
        if differing := sorted(expected ^ now.stored.keys()):
            raise ValueError(
                f"The spec and the state disagree on whether to prune {differing[0]!r}. "
                "The state was made with another spec or registry, or a selector depends on more "
                "than paths and shapes. Call `init` again, with the spec that is in use."
            )
        return plan

    def _prune(self, now: Snapshot, plan: Plan, prior: Masks, ramp: Ramp | None = None) -> Masks:
        """The plan's masks for this step, and the prior's for the other leaves."""
        # Each step has its own key, so that the state holds none and a resumed run draws the same.
        key = None if self.key is None else jax.random.fold_in(self.key, now.step)
        return prior | plan_masks(
            plan, now.weights, grads=now.grads, key=key, prior=prior, ramp=ramp, fast_compile=True
        )


def if_due(due: ArrayLike, refresh: Callable[[], Any], otherwise: Any) -> Any:
    """`lax.cond`, except that a known answer is taken at once: eager steps must not recompile."""
    if is_traced(due):
        return jax.lax.cond(due, refresh, lambda: otherwise)
    return refresh() if due else otherwise


def if_finite(
    fn: Callable[[Snapshot], Any], now: Snapshot, otherwise: Any, *, at_pruned: bool = True
) -> tuple[Any, ArrayLike]:
    """`(fn(now), False)`, or `(otherwise, True)` if `fn` reads a gradient that is not finite.

    Which it reads is found by tracing it. Checking the others too would cost a pass over them, and
    as operands of the refresh's branch they would all stay in memory in every step.
    """

    def are_finite(paths: Iterable[str]) -> jax.Array:
        if at_pruned:
            return all_finite(now.grads[path] for path in paths)
        masks = now.masks
        return all_finite(where_like(masks[path], now.grads[path]) for path in paths)

    if not is_traced(now.grads) and not is_traced(finite := are_finite(now.grads)) and finite:
        return fn(now), False
    paths, grads = list(now.grads), list(now.grads.values())
    program, shapes = jax.make_jaxpr(
        lambda *grads: fn(dataclasses.replace(now, grads=dict(zip(paths, grads, strict=True)))),
        return_shape=True,
    )(*grads)
    result = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)(*grads))
    jaxpr = program.jaxpr
    used = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    read = [path for path, var in zip(paths, jaxpr.invars, strict=True) if id(var) in used]
    if not read:
        return result, False
    finite = are_finite(read)
    return jax.tree.map(lambda new, old: where_like(finite, new, old), result, otherwise), ~finite


def all_finite(arrays: Iterable[jax.Array]) -> jax.Array:
    """Inside `shard_map` all devices get the same answer, and so keep to one schedule."""
    finite = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
    axes = tuple(jax.typeof(finite).manual_axis_type.varying)
    return jax.lax.pmin(finite.astype(jnp.int32), axes) == 1 if axes else finite


def train_subnetwork(now: Snapshot, optimize: Optimize, stored: Mapping[str, AnyMask]) -> Arrays:
    """The updates that train the weights inside the masks, and cancel the rest."""
    masks = {path: unpack(mask) for path, mask in stored.items()}
    grads = {path: where_like(masks[path], grad) for path, grad in now.grads.items()}
    weights = {path: where_like(masks[path], weight) for path, weight in now.weights.items()}
    return cancel_pruned(optimize(weights, grads, masks), now.weights, masks)


def cancel_pruned(updates: Arrays, weights: Arrays, masks: Masks) -> Arrays:
    """Updates that, added to the weights, leave exactly +0.0 outside the masks."""
    cancelled = {}
    for path, mask in masks.items():
        update, weight = updates[path], weights[path]
        # In a narrower dtype, `-weight` would not cancel the weight.
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(update, weight)
        cancelled[path] = where_like(mask, update.astype(dtype), -weight.astype(dtype))
    return cancelled


def check_steps(name: str, value: Any, least: int = 0) -> None:
    """Requires a number of steps that int32, in which optax counts too, can pass."""
    check_integer(name, value, least, 2**31 - 2)


def check_span(begin: Any, end: Any) -> None:
    """Requires `0 <= begin <= end`."""
    check_steps("begin", begin)
    check_steps("end", end)
    if end < begin:
        raise ValueError(
            f"end ({end}) lies before begin ({begin}). Both are step numbers counted from the "
            "start of training, not durations: pass end >= begin."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class FromMasks(Method):
    """A method that starts from given masks."""

    masks: Masks = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.masks, Mapping):
            raise TypeError(
                f"Expected masks, a flat dict {{path: bool array}}, but got a "
                f"{type(self.masks).__name__}. Make masks with `params, masks = js.prune(params, "
                "spec)`; to prune during training, give sparsify a method such as "
                "js.Gradual(spec, end=...) or js.STE(spec)."
            )
        object.__setattr__(self, "masks", dict(self.masks))

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        return self.masks


class Fixed(FromMasks):
    """Never changes its masks."""

    def due(self, step: jax.Array) -> ArrayLike:
        return False
