"""`accelerate` and `load_sparse`: a model whose pruned weights are stored and multiplied sparse."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsparse.core.layout import Axes, Layout, extent
from jaxsparse.core.messages import counted, listing, printable
from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten, map_leaves, replace_leaves
from jaxsparse.core.selectors import Selector, selected_paths
from jaxsparse.core.sharding import assemble, sharding_of, with_shape
from jaxsparse.ir.rewritten import Rewritten, trace_call
from jaxsparse.ir.trace import Skeleton
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.apply import apply_masks, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.summary import table_lines
from jaxsparse.sparse.matmul import Implementation, check_implementation
from jaxsparse.sparse.speed import is_slower
from jaxsparse.sparse.swap import SparseProgram
from jaxsparse.sparse.weight import SparseWeight, format_name, storage_dtype, to_sparse
from jaxsparse.storage.checkpoints import open_checkpoint
from jaxsparse.storage.errors import MAX_BYTES, PathLike
from jaxsparse.storage.state_dicts import Rename, StateDictError, entry_names, load_state_dict
from jaxsparse.structured.obstacles import RewriteWarning, require_concrete


def accelerate(
    fn: Callable[..., Any],
    params: PyTree,
    masks: Mapping[str, Any],
    *args: Any,
    dtype: DTypeLike | None = None,
    unpruned: "Selector | None" = None,
    only_if_faster: bool = True,
    implementation: Implementation = None,
) -> tuple["Accelerated", PyTree]:
    """Stores the masked weights sparse, and swaps their products for sparse ones.

    The products are found in the jaxpr of `fn`, so the model needs no change: dense and attention
    layers, 1×1 convolutions and a tied output layer, inside loops and branches too. A weight that
    cannot be swapped, or would be slower, stays dense, and `fast_fn.report` says why. Up to
    rounding, `fast_fn(fast, *args)` equals `fn(apply_masks(params, masks), *args)`.

    Args:
        fn: The model, as `fn(params, *args)`.
        params: Its parameters. They are left as they are.
        masks: Their masks.
        *args: Example arguments. Their shapes decide which products are faster sparse, so give
            those that matter most, such as one token for decoding.
        dtype: What the kept values are stored in: float32, bfloat16, float16, or int8 with scales.
            By default it is each weight's own.
        unpruned: Selects weights without a mask to store in `dtype` too, such as an output layer.
        only_if_faster: If false, every weight that can be swapped is, which saves the most memory.
            It has an effect on a CPU only.
        implementation: That of `js.sparse_matmul`. `jax.export` needs `"xla"`.

    Returns:
        `fast_fn`, an `Accelerated`, and `fast`: a tree like `params`, with a `SparseWeight` for
        each weight that was swapped.

    Warns:
        RewriteWarning: No weight was swapped.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["kernel"])
        >>> params = {"kernel": jax.random.normal(jax.random.key(0), (256, 256))}
        >>> params, masks = js.prune(params, js.Unstructured(0.9))
        >>> fast_fn, fast = js.accelerate(fn, params, masks, jnp.ones((1, 256)))
        >>> fast["kernel"].shape, round(fast["kernel"].density, 2)
        ((256, 256), 0.1)
    """
    validate_masks(masks, params)
    leaves = flatten(params)
    packer = _Packer(fn, params, args, masks, dtype, unpruned, only_if_faster, implementation)
    require_concrete({path: leaves[path] for path in packer.paths}, "params", "accelerate")
    require_concrete(masks, "masks", "accelerate")
    for path in packer.paths:
        mask = np.asarray(unpack(masks[path])) if path in masks else None
        packer.pack(path, lambda path=path: leaves[path], mask)  # type: ignore[misc]
    dense = {path: mask for path, mask in masks.items() if path not in packer.sparse}
    return packer.finish(apply_masks(params, dense) if dense else params)


def load_sparse(
    path: PathLike,
    fn: Callable[..., Any],
    like: PyTree,
    *args: Any,
    dtype: DTypeLike | None = None,
    unpruned: "Selector | None" = None,
    only_if_faster: bool = True,
    implementation: Implementation = None,
    rename: Rename | None = None,
    max_bytes: int = MAX_BYTES,
) -> tuple["Accelerated", PyTree]:
    """`accelerate` for a checkpoint of `js.save`. It holds one dense weight at a time.

    `like` is a tree like the params, whose leaves may be `jax.ShapeDtypeStruct`s. `rename` and
    `max_bytes` are those of `js.load`, and the other arguments those of `js.accelerate`.

    Raises:
        FileFormatError: If the file is truncated, corrupted, foreign, too large or too new.
        StateDictError: If it does not fit `like`.
    """
    leaves = flatten(like)
    with open_checkpoint(path, max_bytes) as (tensors, masks):
        names = entry_names(like, tensors, rename)

        def load_all_but(skipped: Collection[str]) -> PyTree:
            blank = np.zeros(())
            entries = dict(tensors) | {names[each]: blank for each in skipped}
            try:
                template = replace_leaves(like, dict.fromkeys(skipped, blank))
                return load_state_dict(template, entries, rename=rename)
            except StateDictError as error:
                raise dataclasses.replace(error, source=str(path)) from None

        def read(leaf: str) -> Any:
            tensor, sharding = tensors[names[leaf]], sharding_of(leaves[leaf])
            return (
                assemble(tensor.shape, sharding, tensor.read_regions) if sharding else tensor.load()
            )

        # Refuse a file that does not fit before any long work.
        fits = [p for p, name in names.items() if _type(tensors[name]) == _type(leaves[p])]
        load_all_but(fits)
        masked = [leaf for leaf, name in names.items() if name in masks]
        packer = _Packer(fn, like, args, masked, dtype, unpruned, only_if_faster, implementation)
        for leaf in packer.paths:
            mask = masks[names[leaf]].load() if leaf in masked else None
            packer.pack(leaf, lambda leaf=leaf: read(leaf), mask)  # type: ignore[misc]
        return packer.finish(load_all_but(packer.sparse))


def _type(array: Any) -> tuple[Any, Any]:
    return getattr(array, "shape", None), getattr(array, "dtype", None)


class WeightReport(NamedTuple):
    """What `accelerate` did with one weight.

    Attributes:
        format: Such as "bitmask int8", or "dense".
        density: The share of the weight that its mask keeps.
        nbytes: The bytes that it takes now.
        dense_nbytes: The bytes that it took.
        reason: Why it stayed dense; None if it did not.
    """

    format: str
    density: float
    nbytes: int
    dense_nbytes: int
    reason: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class AccelerationReport:
    """The outcome of `accelerate`. It prints as a table.

    Attributes:
        weights: A report for each masked weight, by path.
    """

    weights: Mapping[str, WeightReport]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def dense_nbytes(self) -> int:
        return sum(weight.dense_nbytes for weight in self.weights.values())

    def __repr__(self) -> str:
        rows = [
            (printable(path), f"{1 - w.density:.1%}", w.format, f"{w.nbytes:,}", w.reason or "")
            for path, w in self.weights.items()
        ]
        swapped = sum(weight.reason is None for weight in self.weights.values())
        total = (
            f"{swapped} of {len(rows)} weights are sparse. "
            f"Together they all take {self.nbytes:,} bytes of {self.dense_nbytes:,}."
        )
        header = "path", "sparsity", "format", "bytes", "why it stays dense"
        return "\n".join([*table_lines(header, list(rows)), total])


class Accelerated(Rewritten):
    """A model with sparse products, called as `fast_fn(fast, *args)`.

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
    ) -> None:
        super().__init__(fn, {path: each.shape for path, each in types.items()})
        self._types, self._axes, self._implementation = types, axes, implementation
        self.report = report

    def adapt(self, fn: Callable[..., Any]) -> "Accelerated":
        """Makes another function of the model, such as a decoding step, run on the same params.

        If it needs a weight dense, that is unpacked in each call, with a `RewriteWarning`.
        """
        return Accelerated(fn, self._types, self._axes, self._implementation, self.report)

    @staticmethod
    def _is_leaf(node: Any) -> bool:
        return isinstance(node, SparseWeight)

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        def dense(path: str, leaf: Any) -> Any:
            if (path in self._axes) != self._is_leaf(leaf):
                raise ValueError(
                    f"{path!r} is {'not ' * (path in self._axes)}a SparseWeight. Pass the params "
                    "that came with this function, not those of the original model."
                )
            if path in self._axes:
                return self._types[path]
            return with_shape(weights[path], np.shape(leaf)) if path in weights else leaf

        return map_leaves(dense, params, self._is_leaf)

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace_call(fn, original, call)
        swapped = SparseProgram(ParameterUses(traced), self._axes, self._implementation)
        if swapped.unpacked:
            warnings.warn(
                "This call needs some sparse weights dense, so it unpacks them each time. To keep "
                "them dense, accelerate this call itself."
                + listing(f"{path}: {reason}" for path, reason in swapped.unpacked.items()),
                RewriteWarning,
                stacklevel=1,
            )
        arrays = [*map(weights.get, traced.params), *Skeleton.split(call)[0]]
        return swapped.run(*arrays), traced.result


class _Packer:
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
        self._fn, self._dtype, self._implementation = fn, dtype, implementation
        self._weighs_speed = only_if_faster and jax.default_backend() == "cpu"
        chosen = {
            *masked,
            *(() if unpruned is None else selected_paths(params, unpruned, "unpruned")),
        }
        traced, leaves = trace_call(with_updates(fn), params, *args), flatten(params)
        self._types = {path: with_shape(leaves[path], v.shape) for path, v in traced.params.items()}
        self.paths = [path for path in traced.params if path in chosen]
        self.sparse: dict[str, SparseWeight] = {}
        self._reports: dict[str, WeightReport] = {}

        uses = ParameterUses(traced)
        self._axes = {path: axes for path in self.paths if (axes := _axes_of(uses, path))}
        self._program = SparseProgram(uses, self._axes)
        self._reasons = self._program.unpacked | {
            path: f"it {uses.why_no_axes(path) or 'is in no matrix product'}"
            for path in self.paths
            if path not in self._axes
        }

    def pack(self, path: str, read: Callable[[], Any], mask: np.ndarray | None) -> None:
        """Packs a weight if that is possible and pays. Only then is it read."""
        dense = self._types[path]
        density = 1.0 if mask is None else np.count_nonzero(mask) / max(mask.size, 1)
        nbytes = dense.size * dense.dtype.itemsize
        if reason := self._reasons.get(path) or self._why_slower(path, density):
            self._reports[path] = WeightReport("dense", density, nbytes, nbytes, reason)
            return
        stack, _, inputs, outputs = self._axes[path]
        mask = np.broadcast_to(True, dense.shape) if mask is None else mask
        try:
            weight = to_sparse(
                read(), mask, layout=Layout(inputs, outputs, stack), dtype=self._dtype
            )
        except ValueError as error:
            error.add_note(f"The weight is {path!r}.")
            raise
        self.sparse[path] = weight
        self._reports[path] = WeightReport(format_name(weight), density, weight.nbytes, nbytes)

    def finish(self, params: PyTree) -> tuple[Accelerated, PyTree]:
        """The function and its params, given a tree with the leaves that stay dense."""
        if not self.sparse:
            reasons = (f"{path}: {report.reason}" for path, report in self._reports.items())
            message = "No weight was made sparse" + (
                f".{listing(reasons)}" if self.paths else ", as none has a mask."
            )
            warnings.warn(message, RewriteWarning, stacklevel=3)
        axes = {path: self._axes[path] for path in self.sparse}
        report = AccelerationReport(self._reports)
        fast_fn = Accelerated(self._fn, self._types, axes, self._implementation, report)
        return fast_fn, replace_leaves(params, self.sparse)

    def _why_slower(self, path: str, density: float) -> str | None:
        if not self._weighs_speed:
            return None
        dense, axes, products = self._types[path], self._axes[path], self._program.products[path]
        inputs, outputs = extent(dense.shape, axes.inputs), extent(dense.shape, axes.outputs)
        layers = extent(dense.shape, axes.stack) if products[0].layers is None else 1
        rows = (
            max(math.prod(p.use.op.outputs[0].shape) // len(p.columns) for p in products) // layers
        )
        # The kernels compute every output for each input, even where a product wants only some.
        wanted = sum(len(p.columns) for p in products) / len({p.input_key(()) for p in products})
        work = density * max(outputs / wanted, 1)
        if not is_slower(inputs, outputs, work, storage_dtype(dense.dtype, self._dtype), rows):
            return None
        return f"it would be slower at this size and sparsity, for {counted(rows, 'row')}"


def _axes_of(uses: ParameterUses, path: str) -> Axes | None:
    """A weight's axes in its first product with activations."""
    found = uses.usages[path].uses if path in uses.usages else []
    return next((use.axes for use in sorted(found, key=lambda use: not use.meets_data)), None)
