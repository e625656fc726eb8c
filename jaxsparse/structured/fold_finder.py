"""Finding the products whose results are only scaled and shifted, channel by channel."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.ir.rewrite import per_step, rewrite
from jaxsparse.ir.rewritten import new_versions
from jaxsparse.ir.signature import IndexKind, indices_of
from jaxsparse.ir.trace import Traced
from jaxsparse.ir.uses import ParameterUses, Use
from jaxsparse.structured.obstacles import Obstacle

SCALINGS, SHIFTS = ("mul", "div"), ("add", "sub")


class Term(NamedTuple):
    """An operation between a layer's result, at `position`, and one number for each channel."""

    op: Op
    position: int
    axis: int

    @property
    def vector(self) -> Value:
        return self.op.inputs[1 - self.position]


@dataclasses.dataclass(frozen=True)
class Fold:
    """A product with the terms after it, which are usually its bias and a batch norm.

    Attributes:
        use: The product's weight.
        axis: The axis of that operand along which the output channels run.
        terms: What to fold.
        bias: The path of the leaf that takes the combined shift, if there is one to take it.
    """

    use: Use
    axis: int
    terms: tuple[Term, ...]
    bias: str | None = None

    @property
    def kernel(self) -> str:
        return self.use.path

    @property
    def scans(self) -> list[Scan]:
        """The scans round the product."""
        return _scans(self.use.step)

    @property
    def loops(self) -> list[Scan]:
        """Those of them that have another slice of the kernel at each step."""
        slicing = [step.op for step in self.use.lineage.steps() if step.crossing == "slice"]
        return [scan for scan in self.scans if scan in slicing]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the new bias: the layers, and then the channels."""
        return (*(scan.length for scan in self.loops), self.use.weight.shape[self.axis])

    @property
    def shifts(self) -> bool:
        return any(term.op.name in SHIFTS for term in self.terms)

    def has_channels_first(self, shape: tuple[int, ...]) -> bool:
        """Whether a bias of this shape is stacked along its last axes."""
        return shape != self.shape and shape == (self.shape[-1], *self.shape[:-1])


class FoldFinder:
    """What can be folded in a program that was traced `with_updates`, and what cannot.

    Attributes:
        skipped: Why some kernels are to be left alone whatever the program says, by path.
        found: The folds, by the path of their kernel.
        freed: The paths of the leaves that the folded program has no more use for.
    """

    def __init__(self, traced: Traced, skipped: Mapping[str, str]) -> None:
        uses = ParameterUses(traced, min_ndim=1)
        self._traced, self._flow, self._data, self.skipped = traced, uses.flow, uses.data, skipped
        self._uses = {(u.step, u.operand): u for each in uses.usages.values() for u in each.uses}
        self._paths = {value: path for path, value in traced.params.items()}
        self._updated = {traced.params[path] for path in new_versions(traced).values()}
        self._refused: list[tuple[Obstacle, tuple[Term, ...]]] = []
        self.found = {fold.kernel: fold for step in self._flow.steps for fold in self._after(step)}
        self.freed = self._assign_bias_leaves()

    def folded(self, baked: Mapping[str, Any]) -> Program:
        """The program without the terms. A shift that has no leaf to live in is in `baked`."""
        before: list[Op] = []
        edits: dict[Op, list[Op]] = {}
        for fold in self.found.values():
            last, shifts = fold.terms[-1], []
            if fold.bias is not None or fold.kernel in baked:
                aval = jax.core.ShapedArray(fold.shape, last.vector.dtype)
                stack = Value(aval, baked.get(fold.kernel))
                shifts = [per_step(stack, fold.loops)]
            if fold.bias is not None:
                leaf = self._traced.params[fold.bias]
                read = last.op.replaced(functools.partial(_read_bias, fold), [leaf])
                before.append(dataclasses.replace(read, outputs=(stack,)))
            for term in fold.terms:
                operands = [term.op.inputs[term.position], *(shifts if term is last else ())]
                edits[term.op] = [term.op.replaced(functools.partial(_shift, term.axis), operands)]
        program = dataclasses.replace(self._flow.program, ops=(*before, *self._flow.program.ops))
        return drop_dead_code(rewrite(program, edits.get), keep_effects=True)

    def vectors(self, *leaves: Any) -> list[jax.Array]:
        """The numbers of each term of each fold, in a shape that broadcasts to the fold's."""
        terms = [(fold, term) for fold in self.found.values() for term in fold.terms]
        known = dict(zip(self._traced.params.values(), leaves, strict=True))
        values = self._ancestors(term.vector for _, term in terms)
        steps = {self._flow.writers[v] for v in values if v in self._flow.writers}
        for step in sorted(steps, key=lambda step: step.number):
            known.update(_at_every_step(step, known))

        def vector(fold: Fold, term: Term) -> jax.Array:
            loops = (slice(None) if scan in fold.loops else 0 for scan in fold.scans)
            own = (slice(None) if k == term.axis else 0 for k in range(term.vector.ndim))
            array = _for_each_step(term.vector, fold.scans, known)[(*loops, *own)]
            return array if term.vector.ndim else array[..., None]

        return [vector(fold, term) for fold, term in terms]

    def outline(self) -> dict[str, Any]:
        """What was folded into each kernel: equal for two calls if the same kernels serve both."""
        return {
            kernel: (fold.bias, [(t.op.name, t.position, self._recipe(t)) for t in fold.terms])
            for kernel, fold in self.found.items()
        }

    def _recipe(self, term: Term) -> list[Any]:
        """How a term's vector is computed, but for the moves that fit it to a call's shapes."""
        recipe: list[Any] = []
        for value in self._ancestors([term.vector]):
            step, array = self._flow.writers.get(value), value.known_array
            if array is not None:
                recipe.append(array.tobytes())
            elif step is None:
                recipe.append(self._paths.get(value))
            elif not _keeps_every_entry(step):
                op = step.op
                numbers = [n for n in jax.tree.leaves(dict(op.params)) if isinstance(n, int)]
                sizes = [] if op.name in SCALINGS + SHIFTS else [v.aval.size for v in step.operands]
                recipe.append((op.name, [] if step.crossing else numbers, sizes))
        return recipe

    def obstacles(self) -> tuple[Obstacle, ...]:
        """Every batch norm that stays, with the reason."""
        terms = [term for _, terms in self._refused for term in terms]
        terms += [term for fold in self.found.values() for term in fold.terms]
        explained = self._flow.ancestors(term.vector for term in terms)
        reason = (
            "belongs to a normalisation that does not follow directly on a product whose result "
            "nothing else reads"
        )
        roots = (step for step in self._roots_of_statistics() if step.results[0] not in explained)
        unexplained = (Obstacle(step.op.place, reason) for step in roots)
        return (*(obstacle for obstacle, _ in self._refused), *unexplained)

    def _roots_of_statistics(self) -> list[Step]:
        """Square roots of stored vectors, as in `rsqrt(var + epsilon)`."""
        steps = self._flow.steps
        sums = (s for s in steps if any(i.kind is IndexKind.SUMMED for i in s.signature.indices))
        computed = self._flow.descendants([*self._traced.args, *(s.results[0] for s in sums)])
        roots = (step for step in steps if step.op.name in ("rsqrt", "sqrt"))
        return [step for step in roots if step.results[0].ndim and step.results[0] not in computed]

    def _after(self, step: Step) -> Iterator[Fold]:
        """The fold that starts at this step, if there is one."""
        if step.kind != "product" or step.results[0] not in self._data:
            return
        (result,) = step.signature.results
        candidates = (
            (operand, place, self._terms(step.results[0], result.index(axis)))
            for operand, (value, axes) in enumerate(step.reads())
            for place, axis in enumerate(axes)
            if value not in self._data and axis in result
        )
        for operand, place, terms in candidates:
            if any(term.op.name in SCALINGS and self._is_per_channel(term) for term in terms):
                use = self._uses.get((step, operand))
                fold = Fold(use, place, terms) if use and self._is_private(use) else None
                if reason := self._objection(fold):
                    self._refused.append((Obstacle(step.op.place, reason), terms))
                elif fold is not None:
                    yield fold
                return

    def _objection(self, fold: Fold | None) -> str | None:
        if fold is None:
            return "has a kernel that is closed over, computed or used elsewhere too"
        leaf, sources = (
            self._traced.params[fold.kernel],
            self._ancestors(t.vector for t in fold.terms),
        )
        writers = (self._flow.writers.get(value) for value in sources)
        if not _can_hold_any_number(leaf):
            return f"has a kernel of {leaf.dtype}, which is too coarse to be rescaled"
        if self._updated.intersection([leaf, *sources]):
            return "has a kernel, a scale or a shift that the model updates in each call"
        if any(s and s.crossing == "slice" and s.op not in fold.loops for s in writers):
            return "has one kernel for all steps of a scan, but a normalisation for each"
        for scope in fold.use.step.scopes:
            if not isinstance(scope, Call):
                return f"is inside a {scope.name}, which cannot be rewritten"
            if scope.has_custom_derivative:
                return "is inside a custom derivative, whose rule needs the unfolded weights"
        return self.skipped.get(fold.kernel)

    def _is_private(self, use: Use) -> bool:
        """Whether the operand is a rearrangement of the leaf, and nothing else reads either."""
        values = (lineage.value for lineage in use.lineage.history())
        steps = use.lineage.steps()
        return all(map(self._flow.only_reader, values)) and all(
            step.crossing == "slice" or _rearranges(step) for step in steps
        )

    def _terms(self, value: Value, axis: int) -> tuple[Term, ...]:
        """The unbroken run of terms after a value whose channels lie along `axis`."""
        terms = []
        while (reader := self._flow.only_reader(value)) and not reader[0].crossing:
            step, position = reader
            result = position if step.kind == "copy" else 0
            channels = step.signature.operands[position][axis]
            if self._is_term(Term(step.op, position, axis)):
                terms.append(Term(step.op, position, axis))
            elif _keeps_every_entry(step) and channels in step.signature.results[result]:
                axis = step.signature.results[result].index(channels)
            else:
                break
            value = step.results[result]
        # What comes after the norm, such as a division by the length, may differ in each call.
        while terms and not self._is_per_channel(terms[-1]):
            terms.pop()
        return tuple(terms)

    def _is_term(self, term: Term) -> bool:
        op = term.op
        if op.name not in SCALINGS + SHIFTS or (op.name == "div" and term.position == 1):
            return False
        main, result = op.inputs[term.position], op.outputs[0]
        return (
            term.vector not in self._data
            and (main.shape, main.dtype) == (result.shape, result.dtype)
            and jnp.issubdtype(result.dtype, jnp.floating)
            and self._varying_axes(term.vector) <= {term.axis}
            and self._data.isdisjoint(self._ancestors([term.vector]))
        )

    def _is_per_channel(self, term: Term) -> bool:
        """False for one factor that all channels share, such as attention's."""
        has_one_channel = term.vector.ndim > 0 and term.op.outputs[0].shape[term.axis] == 1
        return has_one_channel or bool(self._varying_axes(term.vector))

    def _varying_axes(self, value: Value) -> set[int]:
        """The axes along which a value may differ. Haiku broadcasts a bias to the full shape."""
        step = self._flow.writers.get(value)
        if step is not None and step.op.name == "broadcast_in_dim":
            places = step.op.params["broadcast_dimensions"]
            return {places[k] for k in self._varying_axes(step.operands[0])}
        return {k for k, size in enumerate(value.shape) if size != 1}

    def _ancestors(self, values: Iterable[Value]) -> list[Value]:
        """The values and all that it takes to compute them, the nearest first."""
        found = list(dict.fromkeys(values))
        seen = set(found)
        for value in found:
            step = self._flow.writers.get(value)
            fresh = [v for v in dict.fromkeys(_operands(step) if step else ()) if v not in seen]
            found += fresh
            seen.update(fresh)
        return found

    def _assign_bias_leaves(self) -> list[str]:
        """Gives each shift one of the leaves that folding frees, and returns the others."""
        params, before = self._traced.params, self._traced.read_by(self._flow.program)
        while True:
            after = set(self._traced.read_by(self.folded({})))
            freed = [path for path in before if path not in after]
            biases: dict[str, str | None] = {}
            for fold in list(self.found.values()):
                leaves = self._leaves_behind(fold)
                spare = (p for p in leaves if p in freed and p not in biases.values())
                spare = (p for p in spare if _can_hold_any_number(params[p]))
                fitting = (p for p in spare if params[p].aval.size == math.prod(fold.shape))
                biases[fold.kernel] = next(fitting, None) if fold.shifts else None
                if fold.shifts and leaves and biases[fold.kernel] is None:
                    reason = (
                        "is followed by a normalisation with no leaf to hold the new bias: they "
                        "are all used elsewhere too, or of another size or type"
                    )
                    self._refused.append((Obstacle(fold.kernel, reason), fold.terms))
                    del self.found[fold.kernel]
            if len(biases) == len(self.found):
                break
        self.found = {k: dataclasses.replace(f, bias=biases[k]) for k, f in self.found.items()}
        return [path for path in freed if path not in biases.values()]

    def _leaves_behind(self, fold: Fold) -> list[str]:
        """The leaves that a fold's terms read, starting with the last bias."""
        values = (v for term in fold.terms[::-1] for v in self._ancestors([term.vector]))
        return [self._paths[value] for value in values if value in self._paths]


def _scans(step: Step) -> list[Scan]:
    return [scope for scope in step.scopes if isinstance(scope, Scan)]


def _operands(step: Step) -> Sequence[Value]:
    """A value that comes out of a call is computed by running the whole call."""
    return step.operands[:1] if step.crossing in ("enter", "slice") else step.op.inputs


def _for_each_step(value: Value, scans: Sequence[Scan], known: Mapping[Value, Any]) -> jax.Array:
    array = value.constant if value.is_constant else known[value]
    return jnp.broadcast_to(
        jnp.asarray(array, value.dtype), (*(s.length for s in scans), *value.shape)
    )


def _at_every_step(step: Step, known: Mapping[Value, Any]) -> Iterable[tuple[Value, Any]]:
    """A step's results, with a leading axis for each scan round them."""
    scans = _scans(step)
    arrays = [_for_each_step(value, scans, known) for value in _operands(step)]
    if step.crossing in ("enter", "slice"):
        is_repeated = step.crossing == "enter" and isinstance(step.op, Scan)
        return [
            (step.results[0], jnp.expand_dims(arrays[0], len(scans)) if is_repeated else arrays[0])
        ]
    function: Any = step.op.bind
    for scan in scans[::-1]:
        function = jax.vmap(function, axis_size=scan.length)
    return zip(step.op.outputs, function(*arrays), strict=True)


def _keeps_every_entry(step: Step) -> bool:
    """Whether it only copies, rearranges or repeats one operand for each result."""
    if not step.preserves_values or len(step.sources(0)) > 1:
        return False
    kept = indices_of(step.signature.results[0])
    is_cut = any(
        index.size != 1 and index not in kept for index in indices_of(step.signature.operands[0])
    )
    return step.op.name == "rev" or not is_cut


def _rearranges(step: Step) -> bool:
    sizes = ([value.aval.size for value in side] for side in (step.operands, step.results))
    return step.preserves_values and next(sizes) == next(sizes)


def _can_hold_any_number(value: Value) -> bool:
    """False for quantised values, which mean something only at the scale that they have."""
    return jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize >= 2


def _read_bias(fold: Fold, leaf: jax.Array) -> list[jax.Array]:
    leaf = jnp.moveaxis(leaf, 0, -1) if fold.has_channels_first(leaf.shape) else leaf
    return [leaf.reshape(fold.shape)]


def _shift(axis: int, x: jax.Array, *shift: jax.Array) -> list[jax.Array]:
    """What a term becomes: nothing at all, or the addition of a vector along `axis`."""
    shape = [-1 if k == axis else 1 for k in range(x.ndim)]
    return [x + shift[0].astype(x.dtype).reshape(shape) if shift else x]
