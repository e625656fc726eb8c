"""A traced program: a list of operations over values, which can be cut, edited and run.

It is a jaxpr made easy to work on. Every operand is a hashable `Value`, literals and closed-over
arrays included. Loops and calls hold their bodies as programs, and look alike on every version
of JAX. Nothing is ever mutated, so an edited program shares what it leaves alone.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxsparse.core.messages import printable
from jaxsparse.ir import compat
from jaxsparse.ir.batch_first import BatchFirstName, batch_first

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
        return self.dtype is not None and jax.dtypes.issubdtype(self.dtype, jnp.inexact)

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def known_array(self) -> np.ndarray | None:
        """The numbers that it holds, if they are known before the program runs."""
        is_opaque = isinstance(self.constant, jax.core.Tracer | jax.Ref)
        if not self.is_constant or is_opaque or not isinstance(self.dtype, np.dtype):
            return None
        return np.asarray(self.constant)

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
    def is_concatenation(self) -> bool:
        return self.name == "concatenate"

    @property
    def is_random_draw(self) -> bool:
        return self.name == "random_bits"

    @property
    def source(self) -> str:
        """The line of the user's code that made it."""
        # Inside a jitted function of JAX's own, such as `jnp.take`, only the call has such a line.
        return next(filter(None, map(compat.source_line, (self.eqn, *self.callers))), "")

    @property
    def name_stack(self) -> str:
        """The names of the layers and transformations round it."""
        return str(self.eqn.source_info.name_stack)

    @functools.cached_property
    def place(self) -> str:
        """Where the user can find it: the primitive, the layer's name if any, and the line."""
        layer = f" in {self.name_stack}" if self.name_stack else ""
        return printable(f"{self.name}{layer} at {self.source.rpartition(os.sep)[2]}")

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        """Applies it to arrays or tracers; keywords replace parameters of the primitive."""
        if isinstance(self.params.get("name"), BatchFirstName):
            values = (batch_first(*values),)
        return compat.bind(self.eqn, values, changes)

    def replaced(self, function: FlatFunction, inputs: Sequence[Value] | None = None) -> Function:
        """An operation that computes the same values as `function(*inputs)`."""
        inputs = self.inputs if inputs is None else tuple(inputs)
        return Function(
            "function", inputs, self.outputs, self.eqn, (), function, callers=self.callers
        )

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.name}{list(self.inputs)}"


@dataclasses.dataclass(eq=False, repr=False)
class Function(Op):
    """Python code in place of an operation. Its operands and results may be any objects."""

    function: FlatFunction = list

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        with compat.replaying(self.eqn):
            return list(self.function(*values, **changes))


@dataclasses.dataclass(eq=False, repr=False)
class Call(Op):
    """A `jit`, `remat`, `custom_jvp` or `custom_vjp`, and the base of all control flow.

    Each maps `(*consts, *carry, *xs)` to `(*carry, *ys)`, and every body has an input for every
    operand. Only loops have a carry, and only a scan has xs.

    Attributes:
        traced_as: Once it is edited, the call as it was traced.
    """

    num_carry: int = 0
    num_xs: int = 0
    traced_as: Call | None = None

    @property
    def branches(self) -> tuple[Program, ...]:
        """The bodies whose outputs are its results."""
        return self.bodies

    @property
    def has_custom_derivative(self) -> bool:
        return self.name in compat.CUSTOM_CALLS

    @property
    def has_custom_jvp(self) -> bool:
        return self.name == "custom_jvp_call"

    def split_inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Anything that runs parallel to the inputs, as `consts, carry, xs`."""
        last = len(items) - self.num_xs
        first = last - self.num_carry
        return list(items[:first]), list(items[first:last]), list(items[last:])

    def split_outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """Anything that runs parallel to the outputs, as `carry, ys`."""
        return list(items[: self.num_carry]), list(items[self.num_carry :])

    def edit(self, **fields: Any) -> Self:
        """The same kind of call with other `bodies`, and `inputs` and `outputs` to match."""
        return dataclasses.replace(self, traced_as=self.traced_as or self, **fields)

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        if self.traced_as is None:
            return super().bind(*values, **changes)
        with compat.replaying(self.eqn), self.eqn.ctx.manager:
            return list(self._edited(*values, **changes))

    @functools.cached_property
    def _edited(self) -> FlatFunction:
        # Under `jit`, repeated eager calls do not trace and compile the bodies again.
        return jax.jit(self.around(*(body.run for body in self.bodies)), inline=True)

    def around(self, *bodies: FlatFunction) -> FlatFunction:
        """This call as a function, with a `body(*arrays) -> list` for each of its own bodies."""
        (body,) = bodies
        if self.has_custom_derivative:
            return self._around_custom(body)
        if self.name == "remat2":
            return self._around_remat(body)
        if self.name == "jit":
            return jax.jit(lambda *values: tuple(body(*values)), **self._shardings())
        return body

    def _shardings(self) -> dict[str, Any]:
        options = {}
        for param, side in (("in_shardings", "inputs"), ("out_shardings", "outputs")):
            traced = getattr(self.traced_as or self, side)
            entries = map(
                dict(zip(traced, self.params[param], strict=True)).get, getattr(self, side)
            )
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

    def _around_custom(self, body: FlatFunction) -> FlatFunction:
        """The derivative stays the user's rule, on the operands that it was written for."""
        varied = slice(self.params.get("num_consts", 0), len(self.eqn.invars))

        def original(primals: Sequence[Any]) -> FlatFunction:
            return lambda *values: compat.bind(self.eqn, (*primals[: varied.start], *values), {})

        def backward(primals: Sequence[Any], cotangents: list[Any]) -> tuple[Any, ...]:
            grads = [None] * len(primals)
            grads[varied] = jax.vjp(original(primals), *primals[varied])[1](cotangents)
            return tuple(grads)

        if self.has_custom_jvp:
            with_jvp = jax.custom_jvp(lambda *values: body(*values))
            with_jvp.defjvp(lambda p, t: jax.jvp(original(p), p[varied], t[varied]))
            return with_jvp
        with_vjp = jax.custom_vjp(lambda *values: body(*values))
        with_vjp.defvjp(lambda *primals: (with_vjp(*primals), primals), backward)
        return with_vjp


class Cond(Call):
    """A `cond` or a `switch`. Its first operand chooses the body."""

    def around(self, *bodies: FlatFunction) -> FlatFunction:
        platforms = self.params.get("branches_platforms")
        if platforms is None:
            return lambda *values: jax.lax.switch(values[0], bodies, *values)
        pairs = zip(platforms, bodies, strict=True)
        by_platform = {name: body for names, body in pairs for name in names or ["default"]}
        return functools.partial(jax.lax.platform_dependent, **by_platform)


class While(Call):
    """A `while_loop`. Its bodies are the test and the step."""

    @property
    def branches(self) -> tuple[Program, ...]:
        return self.bodies[1:]

    def around(self, *bodies: FlatFunction) -> FlatFunction:
        test, step = bodies
        ndim = self.bodies[0].outputs[0].ndim  # Under `vmap`, each example has its own test.

        def loop(*values: Any) -> list[Any]:
            consts, init, _ = self.split_inputs(values)

            def advance(carry: list[Any]) -> list[Any]:
                new = list(step(*consts, *carry))
                if not ndim:
                    return new
                (going,) = test(*consts, *carry)
                return jax.tree.map(lambda a, b: jnp.where(going.T, a.T, b.T).T, new, carry)

            return jax.lax.while_loop(lambda c: jnp.any(test(*consts, *c)[0]), advance, init)

        return loop


class Scan(Call):
    """A `scan`. Its body sees one slice of each of the xs."""

    @property
    def length(self) -> int:
        return self.params["length"]

    @property
    def reverse(self) -> bool:
        return self.params["reverse"]

    def around(self, *bodies: FlatFunction) -> FlatFunction:
        (body,) = bodies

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

    Any values can be the inputs and the outputs, so a segment of a longer program is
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
    def values_read(self) -> dict[Value, None]:
        """What its operations read and what it returns, as an ordered set."""
        return dict.fromkeys([*(value for op in self.ops for value in op.inputs), *self.outputs])

    @property
    def used_inputs(self) -> list[bool]:
        """For each input, whether an operation or an output reads it."""
        return [value in self.values_read for value in self.inputs]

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
