"""Finding the products whose results are only scaled and shifted, channel by channel."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse.ir.constants import constant_array
from jaxsparse.ir.dataflow import Flow, Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.signatures import Role
from jaxsparse.ir.tracing import Traced
from jaxsparse.ir.updates import new_versions
from jaxsparse.structured.obstacles import Obstacle

SCALINGS, SHIFTS = ("mul", "div"), ("add", "sub")
# These move or cast entries, so a factor for each channel passes through them.
_MOVES = frozenset(
    {"broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"}
    | {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
)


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
        kernel: The path of the product's weight.
        moves: The operations that lead from that leaf to the product's operand.
        operand: That operand, and `axis` the one along which its output channels run.
        terms: What to fold.
        home: The path of the leaf that takes the combined shift, if there is one to take it.
    """

    kernel: str
    moves: tuple[Op, ...]
    operand: Value
    axis: int
    terms: tuple[Term, ...]
    home: str | None = None

    @property
    def channels(self) -> int:
        return self.operand.shape[self.axis]

    @property
    def shifts(self) -> bool:
        return any(term.op.name in SHIFTS for term in self.terms)


class Folds:
    """What can be folded in a program that was traced `with_updates`, and what cannot.

    Attributes:
        found: The folds, by the path of their kernel.
        freed: The paths of the leaves that the folded program has no more use for.
    """

    def __init__(self, traced: Traced) -> None:
        self._flow = Flow(traced.program)
        self.program = self._flow.program
        self._params = traced.params
        self._paths = {value: path for path, value in traced.params.items()}
        self._fixed = self._flow.independent_of(traced.args)
        self._updated = {traced.params[path] for path in new_versions(traced).values()}
        self._refused: list[tuple[Obstacle, tuple[Term, ...]]] = []
        self.found = {fold.kernel: fold for op in self.program.ops for fold in self._after(op)}
        self.freed = self._house_shifts(traced)

    def folded(self, baked: Mapping[str, Any]) -> Program:
        """The program without the terms. A shift that has no leaf to live in is in `baked`."""
        edits: dict[Op, Op] = {}
        for fold in self.found.values():
            for term in fold.terms:
                operands = [term.op.inputs[term.position]]
                if term is fold.terms[-1] and fold.home is not None:
                    operands.append(self._params[fold.home])
                elif term is fold.terms[-1] and fold.kernel in baked:
                    operands.append(Value(term.vector.aval, baked[fold.kernel]))
                edits[term.op] = _Shift(
                    "add", tuple(operands), term.op.outputs, term.op.eqn, axis=term.axis
                )
        ops = tuple(edits.get(op, op) for op in self.program.ops)
        edited = Program(self.program.inputs, ops, self.program.outputs)
        return drop_dead_code(edited, keep_effects=True)

    def outline(self) -> dict[str, Any]:
        """What was folded into each kernel: equal for two calls if the same kernels serve both."""
        return {
            kernel: (fold.home, [(t.op.name, t.position, self._recipe(t)) for t in fold.terms])
            for kernel, fold in self.found.items()
        }

    def _recipe(self, term: Term) -> list[Any]:
        """How a term's vector is computed, but for the moves that fit it to a call's shapes."""
        recipe: list[Any] = []
        for value in self._ancestors([term.vector]):
            op, array = self.program.producers.get(value), constant_array(value)
            if array is not None:
                recipe.append(array.tobytes())
            elif op is None:
                recipe.append(self._paths.get(value))
            elif op.name not in _MOVES:
                numbers = [n for n in jax.tree.leaves(dict(op.params)) if isinstance(n, int)]
                sizes = [] if op.name in SCALINGS + SHIFTS else [v.aval.size for v in op.inputs]
                recipe.append((op.name, numbers, sizes))
        return recipe

    def obstacles(self) -> tuple[Obstacle, ...]:
        """Every batch norm that stays, with the reason."""
        terms = [term for _, terms in self._refused for term in terms]
        terms += [term for fold in self.found.values() for term in fold.terms]
        explained = set(self._ancestors(term.vector for term in terms))
        unexplained = (
            Obstacle(
                step.place,
                "belongs to a normalisation that is inside a loop or a custom derivative, or does "
                "not follow straight on a product whose result nothing else reads",
            )
            for step in self._roots_of_statistics()
            if step.results[0] not in explained
        )
        return (*(obstacle for obstacle, _ in self._refused), *unexplained)

    def _roots_of_statistics(self) -> Iterator[Step]:
        """Square roots of stored vectors, as in `rsqrt(var + epsilon)`."""
        vectors = {value for value in self._fixed if value.ndim}
        computed: set[Value] = set()
        for step in self._flow.steps:
            sums = any(index.role is Role.SUMMED for index in step.signature.indices)
            if sums or not computed.isdisjoint(step.operands):
                computed.update(step.results)
            elif step.op.name in ("rsqrt", "sqrt") and step.operands[0] in vectors:
                yield step

    def _after(self, op: Op) -> Iterator[Fold]:
        """The fold that starts at this operation, if there is one."""
        if op.name not in ("dot_general", "conv_general_dilated") or op.outputs[0] in self._fixed:
            return
        step = self._flow.step_of[op]
        (result,) = step.signature.results
        candidates = (
            (operand, place, self._terms(op.outputs[0], result.index(axis)))
            for operand, axes in step.reads()
            for place, axis in enumerate(axes)
            if operand in self._fixed and axis in result
        )
        for operand, place, terms in candidates:
            if not any(t.op.name in SCALINGS and self._is_per_channel(t) for t in terms):
                continue
            leaf, moves = self._origin(operand)
            if leaf not in self._paths or not self._only_reader(leaf):
                reason = "has a kernel that is closed over, computed or used elsewhere too"
            elif not _can_hold_any_number(leaf):
                reason = f"has a kernel of {leaf.dtype}, which is too coarse to be rescaled"
            elif self._updated.intersection([leaf, *self._ancestors(t.vector for t in terms)]):
                reason = "has a kernel, a scale or a shift that the model updates in each call"
            else:
                yield Fold(self._paths[leaf], moves, operand, place, terms)
                return
            self._refused.append((Obstacle(step.place, reason), terms))
            return

    def _only_reader(self, value: Value) -> tuple[Step, int] | None:
        readers = self._flow.readers.get(value, [])
        return readers[0] if len(readers) == 1 and value not in self.program.outputs else None

    def _origin(self, value: Value) -> tuple[Value, tuple[Op, ...]]:
        """The value that this one is a private rearrangement of, and the way from there."""
        moves: list[Op] = []
        while (op := self.program.producers.get(value)) and self._only_reader(value):
            if not _is_move(op) or op.inputs[0].aval.size != value.aval.size:
                break
            moves.insert(0, op)
            value = op.inputs[0]
        return value, tuple(moves)

    def _terms(self, value: Value, axis: int) -> tuple[Term, ...]:
        """The unbroken run of terms after a value whose channels lie along `axis`."""
        terms = []
        while (reader := self._only_reader(value)) and not reader[0].is_crossing:
            step, position = reader
            if self._is_term(Term(step.op, position, axis)):
                terms.append(Term(step.op, position, axis))
            elif (
                _is_move(step.op) and step.signature.operands[0][axis] in step.signature.results[0]
            ):
                axis = step.signature.results[0].index(step.signature.operands[0][axis])
            else:
                break
            value = step.results[0]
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
            term.vector in self._fixed
            and (main.shape, main.dtype) == (result.shape, result.dtype)
            and jnp.issubdtype(result.dtype, jnp.floating)
            and self._varying_axes(term.vector) <= {term.axis}
        )

    def _is_per_channel(self, term: Term) -> bool:
        """False for one factor that all channels share, such as attention's."""
        has_one_channel = term.vector.ndim > 0 and term.op.outputs[0].shape[term.axis] == 1
        return has_one_channel or bool(self._varying_axes(term.vector))

    def _varying_axes(self, value: Value) -> set[int]:
        """The axes along which a value may differ. Haiku broadcasts a bias to the full shape."""
        op = self.program.producers.get(value)
        if op is not None and op.name == "broadcast_in_dim":
            return {op.params["broadcast_dimensions"][k] for k in self._varying_axes(op.inputs[0])}
        return {k for k, size in enumerate(value.shape) if size != 1}

    def _ancestors(self, values: Iterable[Value]) -> list[Value]:
        """The values and all that they are computed from, the nearest first."""
        found = list(dict.fromkeys(values))
        seen = set(found)
        for value in found:
            op = self.program.producers.get(value)
            fresh = [v for v in dict.fromkeys(op.inputs if op else ()) if v not in seen]
            found += fresh
            seen.update(fresh)
        return found

    def _house_shifts(self, traced: Traced) -> list[str]:
        """Gives each shift one of the leaves that folding frees, and returns the others."""
        before = traced.read_by(self.program)
        while True:
            after = set(traced.read_by(self.folded({})))
            freed = [path for path in before if path not in after]
            homes: dict[str, str | None] = {}
            for fold in list(self.found.values()):
                leaves = self._leaves_behind(fold)
                spare = (p for p in leaves if p in freed and p not in homes.values())
                spare = (p for p in spare if _can_hold_any_number(self._params[p]))
                fitting = (p for p in spare if self._params[p].aval.size == fold.channels)
                homes[fold.kernel] = next(fitting, None) if fold.shifts else None
                if fold.shifts and leaves and homes[fold.kernel] is None:
                    reason = (
                        "is followed by a normalisation with no leaf to hold the new bias: they "
                        "are all used elsewhere too, or of another size or type"
                    )
                    self._refused.append((Obstacle(fold.kernel, reason), fold.terms))
                    del self.found[fold.kernel]
            if len(homes) == len(self.found):
                break
        self.found = {k: dataclasses.replace(f, home=homes[k]) for k, f in self.found.items()}
        return [path for path in freed if path not in homes.values()]

    def _leaves_behind(self, fold: Fold) -> list[str]:
        """The leaves that a fold's terms read, starting with the last bias."""
        values = (v for term in fold.terms[::-1] for v in self._ancestors([term.vector]))
        return [self._paths[value] for value in values if value in self._paths]


def _is_move(op: Op) -> bool:
    if op.name not in _MOVES or (op.name == "reshape" and op.params["dimensions"] is not None):
        return False
    return all(map(_can_hold_any_number, op.inputs + op.outputs))


def _can_hold_any_number(value: Value) -> bool:
    """False for quantised values, which mean something only at the scale that they have."""
    return jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize >= 2


@dataclasses.dataclass(eq=False, repr=False)
class _Shift(Op):
    """What a term becomes: nothing at all, or the addition of a vector along `axis`."""

    axis: int = 0

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        x, *shift = values
        shape = [-1 if k == self.axis else 1 for k in range(x.ndim)]
        return [x + shift[0].astype(x.dtype).reshape(shape) if shift else x]
