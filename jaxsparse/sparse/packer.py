"""Packing a model's weights for inference, where that is possible and pays."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsparse.core.layout import Layout, extent
from jaxsparse.core.paths import PyTree, replace_leaves
from jaxsparse.core.selectors import Selector, selected_paths
from jaxsparse.sparse.accelerated import Accelerated
from jaxsparse.sparse.blocks import by_output
from jaxsparse.sparse.implementation import Implementation, check_implementation
from jaxsparse.sparse.report import WeightReport
from jaxsparse.sparse.speed import Workload, why_slower
from jaxsparse.sparse.swap.swappable import Swappable, analyse_call
from jaxsparse.sparse.weight import SparseWeight, format_name, storage_dtype, to_sparse


class Packer:
    """Decides from the program which weights can be sparse, and packs them one at a time.

    Attributes:
        paths: The weights to consider, in the order of the params.
        sparse: Those that have been packed.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        params: PyTree,
        args: tuple[Any, ...],
        masked: Collection[str],
        dtype: DTypeLike | None,
        unpruned: "Selector | None",
        only_if_faster: bool,
        implementation: Implementation,
    ) -> None:
        storage_dtype(np.dtype(np.float32), dtype)
        check_implementation(implementation)
        self._dtype = dtype
        self._implementation = implementation
        self._weighs_speed = only_if_faster and jax.default_backend() == "cpu"
        chosen = set(masked)
        if unpruned is not None:
            chosen.update(selected_paths(params, unpruned, "unpruned"))
        self._model = Swappable(fn, params, analyse_call(fn, params, args), chosen)
        self.paths = self._model.paths
        self.sparse: dict[str, SparseWeight] = {}
        self._reports: dict[str, WeightReport] = {}

    def pack(self, path: str, read: Callable[[], Any], mask: np.ndarray | None) -> None:
        """Packs a weight if that is possible and pays. Only then is it read."""
        dense = self._model.types[path]
        nbytes = dense.size * dense.dtype.itemsize
        if mask is None:
            mask = np.broadcast_to(True, dense.shape)
            density = 1.0
        else:
            density = np.count_nonzero(mask) / max(mask.size, 1)
        reason = self._model.reasons.get(path) or self._why_slower(path, mask)
        if reason:
            self._reports[path] = WeightReport("dense", density, nbytes, nbytes, reason)
            return
        stack, _, inputs, outputs = self._model.axes[path]
        try:
            weight = to_sparse(
                read(),
                mask,
                layout=Layout(inputs, outputs, stack),
                dtype=self._dtype,
                implementation=self._implementation,
            )
        except ValueError as error:
            error.add_note(f"The weight is {path!r}.")
            raise
        self.sparse[path] = weight
        self._reports[path] = WeightReport(format_name(weight), density, weight.nbytes, nbytes)

    def finish(self, params: PyTree) -> tuple[Accelerated, PyTree]:
        """The function and its params, given a tree with the leaves that stay dense."""
        fast_fn = self._model.accelerated(self._reports, self._implementation)
        return fast_fn, replace_leaves(params, self.sparse)

    def _why_slower(self, path: str, mask: np.ndarray) -> str | None:
        if not self._weighs_speed:
            return None
        dense = self._model.types[path]
        axes = self._model.axes[path]
        layers = self._model.layers[path]
        first = layers[0]
        outputs = extent(dense.shape, axes.outputs)
        rows = max(layer.linear.output.aval.size // len(layer.columns) for layer in layers)
        if first.slices is None:  # Each slice of the stack has its own share of the rows.
            rows //= math.prod(first.stack)
        calls = len({layer.input_key for layer in layers})
        wanted = sum(len(layer.columns) for layer in layers) / calls
        workload = Workload(
            rows=rows,
            x_dtype=first.linear.activation.dtype,
            dtype=storage_dtype(dense.dtype, self._dtype),
            outputs_first=axes.outputs < axes.inputs,
            on_the_left=first.linear.operand == 0,
            wanted=min(wanted / outputs, 1),
            model_bytes=sum(each.size * each.dtype.itemsize for each in self._model.types.values()),
            implementation=self._implementation,
        )
        return why_slower(by_output(mask, axes), workload)
