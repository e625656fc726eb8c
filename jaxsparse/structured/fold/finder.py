"""Finding the matmuls whose results are only scaled and shifted, channel by channel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree
from jaxsparse.ir import affine
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.model import AnalysedModel, analyse
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.program import Call, Op, Program, Value
from jaxsparse.ir.rewrite import per_step, rewrite
from jaxsparse.ir.rewritten import new_versions
from jaxsparse.ir.signature import IndexKind
from jaxsparse.structured.fold.fold import Fold, Term, sources

_SHARED_KERNEL = "has a kernel that is closed over, computed or used elsewhere too"
_NO_BIAS_LEAF = (
    "is followed by a normalization with no leaf to hold the new bias: they are all used "
    "elsewhere too, or of another size or type"
)
_NO_MATMUL = (
    "belongs to a normalization that does not follow directly on a matmul whose result nothing "
    "else reads"
)


def analyse_to_fold(fn: Callable[..., Any], params: PyTree, *args: Any) -> AnalysedModel:
    """Traces a model with its `remat`s inlined, as a batch norm may be inside one."""
    return analyse(with_updates(fn), params, *args, keep_effects=True)


class FoldFinder:
    """What can be folded in a program, and what cannot.

    Args:
        model: The model, traced `with_updates`.
        skipped: Why some kernels are to be left alone whatever the program says, by path.
        only: The kernels to fold, if the params are folded already.

    Attributes:
        folds: The folds, by the path of their kernel.
        freed: The paths of the leaves that the folded program has no more use for.
    """

    def __init__(
        self,
        model: AnalysedModel,
        *,
        skipped: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        uses = model.uses_with_vectors
        self.model = model
        self._flow = model.flow
        self._activations = uses.activations
        self._skipped = skipped or {}
        self._only = only
        self._paths = {value: path for path, value in model.params.items()}
        self._updated = {model.params[path] for path in new_versions(model.traced).values()}
        self._layers = {(layer.step, layer.operand): layer for layer in uses.layers}

        self.folds: dict[str, Fold] = {}
        self._refusals: list[Obstacle] = []
        self._refused_terms: list[Term] = []
        for step in self._flow.steps:
            if step.kind == "matmul" and step.results[0] in self._activations:
                self._examine(step)
        self.freed = self._assign_bias_leaves()

    def folded_program(self, constant_biases: Mapping[str, Any]) -> Program:
        """The program without the terms. A bias that has no leaf to live in is given, by kernel."""
        bias_reads: list[Op] = []
        edits: dict[Op, list[Op]] = {}
        for fold in self.folds.values():
            for term in fold.terms:
                edits[term.op] = [term.op.replaced(_identity, [term.op.inputs[term.position]])]
            if fold.bias is None and fold.kernel not in constant_biases:
                continue
            last = fold.terms[-1]
            aval = jax.core.ShapedArray(fold.bias_shape, last.vector.dtype)
            bias = Value(aval, constant_biases.get(fold.kernel))
            if fold.bias is not None:
                leaf = self.model.params[fold.bias]
                read = last.op.replaced(functools.partial(_read_bias, fold), [leaf])
                bias_reads.append(dataclasses.replace(read, outputs=(bias,)))
            operands = [last.op.inputs[last.position], per_step(bias, fold.layer_scans)]
            edits[last.op] = [last.op.replaced(functools.partial(_add_bias, last.axis), operands)]
        program = self._flow.program
        program = dataclasses.replace(program, ops=(*bias_reads, *program.ops))
        return drop_dead_code(rewrite(program, edits.get), keep_effects=True)

    def fingerprints(self) -> dict[str, Any]:
        """What is folded into each kernel: equal for two calls if the same kernel serves both."""
        found = {}
        for kernel, fold in self.folds.items():
            terms = [(term.op.name, term.position, self._recipe(term)) for term in fold.terms]
            found[kernel] = (fold.bias, terms)
        return found

    def _recipe(self, term: Term) -> list[Any]:
        """How a term's vector is computed, but for the moves that fit it to a call's shapes."""
        recipe: list[Any] = []
        for value in sources(self._flow, [term.vector]):
            step = self._flow.writers.get(value)
            array = value.known_array
            if array is not None:
                recipe.append(array.tobytes())
            elif step is None:
                recipe.append(self._paths.get(value))
            elif not affine.keeps_every_entry(step):
                recipe.append(_settings(step))
        return recipe

    def obstacles(self) -> tuple[Obstacle, ...]:
        """Every batch norm that stays, with the reason."""
        terms = list(self._refused_terms)
        for fold in self.folds.values():
            terms += fold.terms
        explained = self._flow.ancestors(term.vector for term in terms)
        obstacles = list(self._refusals)
        for step in self._roots_of_statistics():
            if step.results[0] not in explained:
                obstacles.append(Obstacle(step.op.place, _NO_MATMUL))
        return tuple(obstacles)

    def _roots_of_statistics(self) -> list[Step]:
        """Square roots of stored vectors, as in `rsqrt(var + epsilon)`."""
        sums = [step.results[0] for step in self._flow.steps if _sums(step)]
        computed = self._flow.descendants([*self.model.args, *sums])
        roots = [step for step in self._flow.steps if affine.is_square_root(step.op)]
        return [step for step in roots if step.results[0].ndim and step.results[0] not in computed]

    def _examine(self, step: Step) -> None:
        """Notes the fold that starts at a matmul, or why its normalization has to stay."""
        (result_axes,) = step.signature.results
        for operand, (value, axes) in enumerate(step.reads()):
            if value in self._activations:
                continue
            for position, axis in enumerate(axes):
                if axis not in result_axes:
                    continue
                terms = self._terms_after(step.results[0], result_axes.index(axis))
                if any(affine.is_scaling(t.op) and self._is_per_channel(t) for t in terms):
                    self._add_fold(step, operand, position, terms)
                    return

    def _add_fold(self, step: Step, operand: int, axis: int, terms: tuple[Term, ...]) -> None:
        layer = self._layers.get((step, operand))
        if layer is None or not self._is_private(layer):
            self._refuse(Obstacle(step.op.place, _SHARED_KERNEL), terms)
            return
        fold = Fold(layer, axis, terms)
        reason = self._why_not(fold)
        if reason is None:
            self.folds[fold.kernel] = fold
        else:
            self._refuse(Obstacle(step.op.place, reason), terms)

    def _refuse(self, obstacle: Obstacle, terms: tuple[Term, ...]) -> None:
        self._refusals.append(obstacle)
        self._refused_terms += terms

    def _why_not(self, fold: Fold) -> str | None:
        kernel = self.model.params[fold.kernel]
        inputs = sources(self._flow, [term.vector for term in fold.terms])
        if not _can_hold_any_number(kernel):
            return f"has a kernel of {kernel.dtype}, which is too coarse to be rescaled"
        if self._updated.intersection([kernel, *inputs]):
            return "has a kernel, a scale or a shift that the model updates in each call"
        for value in inputs:
            step = self._flow.writers.get(value)
            if step and step.crossing == "slice" and step.op not in fold.layer_scans:
                return "has one kernel for all steps of a scan, but a normalization for each"
        for scope in fold.layer.step.scopes:
            if not isinstance(scope, Call):
                return f"is inside a {scope.name}, which cannot be rewritten"
            if scope.has_custom_derivative:
                return "is inside a custom derivative, whose rule needs the unfolded weights"
        if self._only is not None and fold.kernel not in self._only:
            return "has a kernel that was left as it is when the model was folded"
        return self._skipped.get(fold.kernel)

    def _is_private(self, layer: LinearLayer) -> bool:
        """Whether the operand is a rearrangement of the leaf, and nothing else reads either."""
        for lineage in layer.lineage.history():
            if self._flow.only_reader(lineage.value) is None:
                return False
        return all(step.crossing == "slice" or _rearranges(step) for step in layer.lineage.steps())

    def _terms_after(self, value: Value, axis: int) -> tuple[Term, ...]:
        """The unbroken run of terms after a value whose channels lie along `axis`."""
        terms = []
        while True:
            reader = self._flow.only_reader(value)
            if reader is None:
                break
            step, position = reader
            if step.crossing:
                break
            result = position if step.kind == "copy" else 0
            channels = step.signature.operands[position][axis]
            term = Term(step.op, position, axis)
            if self._can_fold(term):
                terms.append(term)
            elif affine.keeps_every_entry(step) and channels in step.signature.results[result]:
                axis = step.signature.results[result].index(channels)
            else:
                break
            value = step.results[result]
        # What comes after the norm, such as a division by the length, may differ in each call.
        while terms and not self._is_per_channel(terms[-1]):
            terms.pop()
        return tuple(terms)

    def _can_fold(self, term: Term) -> bool:
        if not affine.is_affine_in(term.op, term.position):
            return False
        operand = term.op.inputs[term.position]
        result = term.op.outputs[0]
        return (
            term.vector not in self._activations
            and operand.shape == result.shape
            and operand.dtype == result.dtype
            and jnp.issubdtype(result.dtype, jnp.floating)
            and affine.varying_axes(self._flow, term.vector) <= {term.axis}
            and self._activations.isdisjoint(sources(self._flow, [term.vector]))
        )

    def _is_per_channel(self, term: Term) -> bool:
        """False for one factor that all channels share, such as attention's."""
        has_one_channel = term.vector.ndim > 0 and term.op.outputs[0].shape[term.axis] == 1
        return has_one_channel or bool(affine.varying_axes(self._flow, term.vector))

    def _assign_bias_leaves(self) -> list[str]:
        """Gives each shift one of the leaves that folding frees, and returns the others."""
        read_before = self.model.traced.read_by(self._flow.program)
        while True:
            read_after = set(self.model.traced.read_by(self.folded_program({})))
            freed = [path for path in read_before if path not in read_after]
            biases = {}
            without_leaf = []
            for fold in self.folds.values():
                leaves = self._leaves_behind(fold)
                if not fold.has_shift or not leaves:
                    continue
                fitting = [path for path in leaves if path in freed and self._can_hold(path, fold)]
                if fitting:
                    biases[fold.kernel] = fitting[0]
                    freed.remove(fitting[0])
                else:
                    without_leaf.append(fold)
            if not without_leaf:
                break
            # Their norms stay, and go on reading leaves that seemed free.
            for fold in without_leaf:
                self._refuse(Obstacle(fold.kernel, _NO_BIAS_LEAF), fold.terms)
                del self.folds[fold.kernel]
        for kernel, bias in biases.items():
            self.folds[kernel] = dataclasses.replace(self.folds[kernel], bias=bias)
        return freed

    def _leaves_behind(self, fold: Fold) -> list[str]:
        """The leaves that a fold's terms read, starting with the last bias."""
        paths = []
        for term in reversed(fold.terms):
            values = sources(self._flow, [term.vector])
            paths += [self._paths[value] for value in values if value in self._paths]
        return paths

    def _can_hold(self, path: str, fold: Fold) -> bool:
        leaf = self.model.params[path]
        return _can_hold_any_number(leaf) and leaf.aval.size == math.prod(fold.bias_shape)


def _sums(step: Step) -> bool:
    return any(index.kind is IndexKind.SUMMED for index in step.signature.indices)


def _settings(step: Step) -> tuple[str, list[int], list[int]]:
    """An operation's name, its integer parameters, and the sizes that its result may depend on."""
    op = step.op
    numbers = []
    if not step.crossing:
        numbers = [leaf for leaf in jax.tree.leaves(dict(op.params)) if isinstance(leaf, int)]
    if affine.is_scaling(op) or affine.is_shift(op):
        return op.name, numbers, []
    return op.name, numbers, [value.aval.size for value in step.operands]


def _rearranges(step: Step) -> bool:
    operand_sizes = [value.aval.size for value in step.operands]
    result_sizes = [value.aval.size for value in step.results]
    return step.preserves_values and operand_sizes == result_sizes


def _can_hold_any_number(value: Value) -> bool:
    """False for quantized values, which mean something only at the scale that they have."""
    return jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize >= 2


def _identity(x: jax.Array) -> list[jax.Array]:
    return [x]


def _read_bias(fold: Fold, leaf: jax.Array) -> list[jax.Array]:
    if fold.has_channels_first(leaf.shape):
        leaf = jnp.moveaxis(leaf, 0, -1)
    return [leaf.reshape(fold.bias_shape)]


def _add_bias(axis: int, x: jax.Array, bias: jax.Array) -> list[jax.Array]:
    shape = [1] * x.ndim
    shape[axis] = -1
    return [x + bias.astype(x.dtype).reshape(shape)]
