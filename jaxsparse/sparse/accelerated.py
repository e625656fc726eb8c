"""The function that `accelerate` returns."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Axes, Layout
from jaxsparse.core.messages import listing
from jaxsparse.core.paths import PyTree, map_leaves
from jaxsparse.core.sharding import with_shape
from jaxsparse.core.stored_sparse import is_stored_sparse
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.rewritten import Adaptation, Rewritten, trace_call
from jaxsparse.ir.trace import Skeleton
from jaxsparse.masks.apply import Masks
from jaxsparse.sparse.counters import Counters
from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.report import AccelerationReport
from jaxsparse.sparse.swap.program import SparseProgram
from jaxsparse.sparse.weight import SparseWeight
from jaxsparse.structured.obstacles import RewriteWarning
from jaxsparse.training.sparse_form.weights import MaskedWeight, TrainableWeight


class Accelerated(Rewritten):
    """A model with sparse matmuls, called as `fast_fn(fast, *args)`.

    It takes any arguments that the original does, and works under `jit`, `vmap`, `scan` and `grad`.

    Attributes:
        report: Each masked weight's format and bytes, or why it stayed dense.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        types: Mapping[str, jax.ShapeDtypeStruct],
        axes: Mapping[str, Axes],
        implementation: Implementation,
        report: AccelerationReport,
        earlier: Sequence[Rewritten],
    ) -> None:
        super().__init__(fn, {path: each.shape for path, each in types.items()}, earlier)
        self._types = types
        self._axes = axes
        self._implementation = implementation
        self.report = report

    def __call__(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        return self._counters.call(super().__call__, (params, *args), kwargs)

    def _wrap(self, fn: Callable[..., Any], adaptation: Adaptation | None) -> None:
        super()._wrap(fn, adaptation)
        self._counters = Counters()

    def _dense(self, params: PyTree) -> tuple[PyTree, Masks]:
        masks = {}

        def unpack(path: str, leaf: Any) -> Any:
            if isinstance(leaf, TrainableWeight | MaskedWeight):
                masks[path] = leaf.tomask()
                return leaf.todense()
            if isinstance(leaf, SparseWeight):
                if self.report.weights[path].density < 1:
                    masks[path] = _mask_of(leaf)
                return leaf.todense().astype(self._types[path].dtype)
            if path in self.report.weights and self.report.weights[path].density < 1:
                masks[path] = leaf != 0  # It stayed dense, and only its zeros tell its mask.
            return leaf

        dense = map_leaves(unpack, params, self._is_leaf)
        return dense, masks

    @staticmethod
    def _is_leaf(node: Any) -> bool:
        return is_stored_sparse(node)

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        def dense(path: str, leaf: Any) -> Any:
            is_sparse = isinstance(leaf, SparseWeight | TrainableWeight)
            if (path in self._axes) != is_sparse:
                verb = "is" if is_sparse else "is not"
                raise self._mismatch(f"{path!r} {verb} a SparseWeight.")
            if isinstance(leaf, MaskedWeight):
                return with_shape(weights[path].values, leaf.shape)
            if is_sparse:
                _check_layout(path, leaf, self._axes[path])
                return _type_beside(self._types[path], weights[path])
            return with_shape(weights[path], np.shape(leaf)) if path in weights else leaf

        return map_leaves(dense, params, self._is_leaf)

    def _run(
        self, original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace_call(self._pure_fn, original, call)
        trainable = any(isinstance(weight, TrainableWeight) for weight in weights.values())
        swapped = SparseProgram(AnalysedModel(traced), self._axes, self._implementation, trainable)
        if swapped.unpacked:
            warnings.warn(
                "This call needs some sparse weights dense, so it unpacks them each time. To keep "
                "them dense, accelerate this call itself."
                + listing(f"{path}: {reason}" for path, reason in swapped.unpacked.items()),
                RewriteWarning,
                stacklevel=1,
            )
        arrays = []
        for path in traced.params:
            weight = weights[path]
            arrays.append(weight.todense() if isinstance(weight, MaskedWeight) else weight)
        arguments, _ = Skeleton.split(call)
        return swapped.run(*arrays, *arguments), traced.result


def _mask_of(weight: SparseWeight) -> jax.Array:
    """Where a weight has a value, even one that is zero or was rounded to zero."""
    values, scales = jax.tree.map(jnp.ones_like, (weight.values, weight.scales))
    return dataclasses.replace(weight, values=values, scales=scales).todense() != 0


def _check_layout(path: str, weight: SparseWeight | TrainableWeight, axes: Axes) -> None:
    """Refuses a weight that was packed anew along other axes, which its shape does not show."""
    if (weight.axes.inputs, weight.axes.outputs) != (axes.inputs, axes.outputs):
        raise ValueError(
            f"{path!r} is packed with inputs={weight.axes.inputs} and "
            f"outputs={weight.axes.outputs}, but the model multiplies by it along other axes. "
            f"Give js.to_sparse layout=js.{Layout(axes.inputs, axes.outputs, axes.stack)}."
        )


def _type_beside(
    dense: jax.ShapeDtypeStruct, weight: SparseWeight | TrainableWeight
) -> jax.ShapeDtypeStruct:
    """The dense weight's type. It loses its sharding on another mesh, as inside `shard_map`."""
    mesh = jax.typeof(weight.values).sharding.mesh
    if isinstance(weight, TrainableWeight):  # Its values may have been cast, as a dense one's may.
        dense = dense.update(dtype=weight.dtype)
    if dense.sharding is None or dense.sharding.mesh == mesh:
        return dense
    return jax.ShapeDtypeStruct(dense.shape, dense.dtype, weak_type=dense.weak_type)
