"""A traced program: a list of operations over values, which can be cut, edited and run.

It is a jaxpr made easy to work on. Every operand is a hashable `Value`, literals and closed-over
arrays included. Loops and calls hold their bodies as programs, and look alike on every version
of JAX. Nothing is ever mutated, so programs may share operations and bodies.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
from jax.extend import core

from jaxsparse.ir import compat
from jaxsparse.ir.batch_axes import BatchFirstName, batch_first

T = TypeVar("T")
FlatFunction = Callable[..., Sequence[Any]]


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """One array in a program. Values compare by identity.

    Attributes:
        aval: Its JAX type.
        constant: The array or number itself if the program holds it, otherwise None.
    """

    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_inexact(self) -> bool:
        return self.dtype is not None and jax.dtypes.issubdtype(self.dtype, jax.numpy.inexact)

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    def __repr__(self) -> str:
        return self.aval.str_short()


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    """One application of a primitive.

    Attributes:
        name: The primitive's name, such as `"dot_general"`.
        inputs: The operands.
        outputs: The results.
        eqn: The equation that it was read from, whose own variables mean nothing here.
        bodies: The programs inside it: a loop's body, the branches of a `cond`.
        callers: The equations of the inlined calls round it, innermost first.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    eqn: core.JaxprEqn
    bodies: tuple[Program, ...] = ()
    callers: tuple[core.JaxprEqn, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def params(self) -> Mapping[str, Any]:
        """The primitive's parameters, as traced."""
        return self.eqn.params

    @property
    def source(self) -> str:
        """The line of the user's code that made it."""
        # Inside a jitted function of JAX's own, such as `jnp.take`, only the call has such a line.
        return next(filter(None, map(compat.source_line, (self.eqn, *self.callers))), "")

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        """Applies it to arrays or tracers; keywords replace parameters of the primitive."""
        if isinstance(self.params.get("name"), BatchFirstName):
            values = (batch_first(*values),)
        return compat.bind(self.eqn, values, changes)

    def operands(self, index: int = 0) -> tuple[Value, ...] | None:
        """What the inputs of `bodies[index]` stand for, or None if the primitive is unknown."""
        if self.name == "cond":
            return self.inputs[1:]
        if self.name == "while":
            tested, read = self.params["cond_nconsts"], self.params["body_nconsts"]
            cond = self.inputs[:tested] + self.inputs[tested + read :]
            return self.inputs[tested:] if index else cond
        return self.inputs if isinstance(self, Call) or self.name == "shard_map" else None

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.name}{list(self.inputs)}"


@dataclasses.dataclass(eq=False, repr=False)
class Call(Op):
    """A `jit`, `remat`, `custom_jvp` or `custom_vjp`: its body has its inputs and outputs.

    Attributes:
        traced_as: Once the body is edited, the call as it was traced.
    """

    traced_as: Call | None = None

    @property
    def body(self) -> Program:
        return self.bodies[0]

    @property
    def has_custom_derivative(self) -> bool:
        return self.name in compat.CUSTOM_CALLS

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        if self.traced_as is None:
            return super().bind(*values, **changes)
        if changes:
            raise TypeError(f"An edited {self.name} has no parameters to change; use `around`.")
        with compat.replaying(self.eqn), self.eqn.ctx.manager:
            return list(self._edited(*values))

    def edit(self, body: Program, inputs: Sequence[Value], outputs: Sequence[Value]) -> Self:
        """The same kind of call with another body, and the operands and results to match."""
        return dataclasses.replace(
            self,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            bodies=(body,),
            traced_as=self.traced_as or self,
        )

    def around(self, body: FlatFunction) -> FlatFunction:
        """This call as a function, with `body(*arrays) -> list` in the place of its own body."""
        if self.has_custom_derivative:
            raise ValueError(
                f"The {self.name} at {self.source} cannot take another body: its derivative rule "
                "was written for this one. Bind it whole, or run its body without the rule."
            )
        if self.name == "remat2":
            return self._around_remat(body)
        if self.name == "jit":
            return jax.jit(lambda *values: tuple(body(*values)), **self._shardings())
        return body

    @functools.cached_property
    def _edited(self) -> FlatFunction:
        # Under `jit`, repeated eager calls do not trace and compile the body again.
        return jax.jit(self.around(self.body.run), inline=True)

    def _per_value(self, param: str, side: str) -> tuple[Any, ...]:
        """A parameter with an entry for each traced input or output, for those there are now."""
        traced = getattr(self.traced_as or self, side)
        entries = dict(zip(traced, self.params[param], strict=True))
        return tuple(entries.get(value) for value in getattr(self, side))

    def _shardings(self) -> dict[str, Any]:
        options = {}
        for param, side in (("in_shardings", "inputs"), ("out_shardings", "outputs")):
            entries = self._per_value(param, side)
            given = tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in entries)
            if any(s is not None for s in given):
                options[param] = given
        return options

    def _around_remat(self, body: FlatFunction) -> FlatFunction:
        prevent_cse = self.params["prevent_cse"]
        prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
        remat = jax.checkpoint(
            lambda *values: body(*values), prevent_cse=prevent_cse, policy=self.params["policy"]
        )
        if self.params["differentiated"] and prevent_cse:
            # A backward pass: without the barrier XLA would reuse the forward pass's arrays.
            return lambda *values: remat(*jax.lax.optimization_barrier(values))
        return remat


@dataclasses.dataclass(eq=False, repr=False)
class Scan(Call):
    """A `scan`: `(*consts, *carry, *xs) -> (*carry, *ys)`, its body seeing one slice of `xs`."""

    num_consts: int = 0
    num_carry: int = 0

    @property
    def length(self) -> int:
        return self.params["length"]

    @property
    def reverse(self) -> bool:
        return self.params["reverse"]

    def split_inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Anything that runs parallel to the inputs, as `consts, carry, xs`."""
        first, last = self.num_consts, self.num_consts + self.num_carry
        return list(items[:first]), list(items[first:last]), list(items[last:])

    def split_outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """Anything that runs parallel to the outputs, as `carry, ys`."""
        return list(items[: self.num_carry]), list(items[self.num_carry :])

    def around(self, body: FlatFunction) -> FlatFunction:
        """This loop as a function, with `body(*consts, *carry, *x) -> [*carry, *y]` inside."""

        def loop(*values: Any) -> list[Any]:
            consts, init, xs = self.split_inputs(values)
            carry, ys = jax.lax.scan(
                lambda carry, x: self.split_outputs(body(*consts, *carry, *x)),
                init,
                xs,
                length=self.length,
                reverse=self.reverse,
                unroll=self.params["unroll"],
            )
            return [*carry, *ys]

        return loop


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Operations in execution order, between inputs and outputs.

    Any values can be the inputs and the outputs, so a stretch of a longer program is
    `Program(inputs, program.ops[start:stop], outputs)`.
    """

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def run(self, *arrays: Any) -> list[Any]:
        """Computes the outputs from one array for each input. It works under any transformation."""
        known = dict(zip(self.inputs, arrays, strict=True))
        for op, finished in zip(self.ops, self._finished, strict=True):
            results = op.bind(*read(known, op.inputs))
            known.update(zip(op.outputs, results, strict=True))
            for value in finished:
                known.pop(value, None)
        return read(known, self.outputs)

    def walk(self) -> Iterator[Op]:
        """Every operation at any depth, each before those in its bodies."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()

    @functools.cached_property
    def producers(self) -> dict[Value, Op]:
        """The operation that computes each value; inputs and constants have none."""
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def consumers(self) -> dict[Value, list[Op]]:
        """The operations that read each value, in order; unread values are absent."""
        readers: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                readers.setdefault(value, []).append(op)
        return readers

    @functools.cached_property
    def _finished(self) -> list[list[Value]]:
        """For each operation, the values that nothing reads after it: an eager run frees them."""
        last = {v: i for i, op in enumerate(self.ops) for v in (*op.inputs, *op.outputs)}
        for value in self.outputs:
            last.pop(value, None)
        finished: list[list[Value]] = [[] for _ in self.ops]
        for value, index in last.items():
            finished[index].append(value)
        return finished


def read(known: Mapping[Value, Any], values: Sequence[Value]) -> list[Any]:
    """The arrays of these values: from `known`, or else the constants that they hold."""
    return [v.constant if v.is_constant and v not in known else known[v] for v in values]
