"""One trace of a model, and all that the features ask of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from jaxsparse.core.layout import Axes
from jaxsparse.ir.coupling.analysis import ChannelAnalysis
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.load import PLAIN_CALLS
from jaxsparse.ir.program import Program, Value
from jaxsparse.ir.residual import ResidualBranch, find_residual_branches
from jaxsparse.ir.rewrite import inline_calls
from jaxsparse.ir.trace import Skeleton, Traced, trace
from jaxsparse.ir.uses import ParameterUses


class AnalysedModel:
    """A traced model with its linear layers, residual branches and channels, found when asked for.

    Make one with `analyse`, or from a `Traced` that is there already, and hand it to everything
    that has a question. Nothing here calls `fn` again: `inlined` gives the same trace with fewer
    calls left in it, and `with_program` an edited one. Steps and values belong to one program, so
    take them all from one object.

    Example:
        >>> def fn(p, x):
        ...     return x + 0.5 * (jnp.tanh(x @ p["up"]) @ p["down"].T)
        >>> params = {"up": jnp.ones((2, 3)), "down": jnp.ones((2, 3))}
        >>> model = analyse(fn, params, jnp.ones((5, 2)))
        >>> [layer.path for layer in model.linear_layers]
        ['up', 'down']

        A layer knows which entries of its weight meet which inputs and outputs of its matmul:

        >>> (down,) = model.layers_of("down")
        >>> down.axes
        Axes(stack=(), window=(), inputs=(1,), outputs=(0,))
        >>> matrices = down.matrices(down.axes)
        >>> matrices.rows.tolist(), matrices.columns.tolist()
        ([[0, 1, 2]], [[0, 1]])

        A branch knows its last layer, and how that layer's result joins the stream:

        >>> branch = model.branch_of(down)
        >>> branch.stream is model.args[0], branch.projection
        (True, OutputProjection(scale=0.5, token_axes=(0,), output_axes=(1,)))

        The hidden units are coupled channels, which nothing keeps from being removed:

        >>> hidden, stream = model.channels.couplings.outer
        >>> hidden.size, list(hidden.leaves), hidden.obstacles
        (3, [('down', 1), ('up', 1)], ())
    """

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self._inlined: dict[frozenset[str], AnalysedModel] = {}

    @property
    def program(self) -> Program:
        return self.traced.program

    @property
    def params(self) -> Mapping[str, Value]:
        """The program's input for each array of the parameters, by path."""
        return self.traced.params

    @property
    def args(self) -> tuple[Value, ...]:
        """The program's input for each array of the other arguments."""
        return self.traced.args

    def inlined(self, calls: Collection[str]) -> AnalysedModel:
        """The model as `analyse(..., inline=calls)` gives it, without prints and callbacks.

        It is this very object if nothing changes. Calls that are inlined here stay so.
        """
        key = frozenset(calls)
        if key not in self._inlined:
            program = drop_dead_code(inline_calls(self.program, key))
            if program is self.program:
                return self
            self._inlined[key] = self.with_program(program)
        return self._inlined[key]

    def with_program(self, program: Program) -> AnalysedModel:
        """The same function as another program, with inputs and outputs in the same order."""
        return AnalysedModel(self.traced.with_program(program))

    def without_updates(self) -> AnalysedModel:
        """For a trace of `with_updates(fn)`, the model that a trace of `fn` itself would give."""
        placeholders = [jax.ShapeDtypeStruct((), float) for _ in self.program.outputs]
        results, skeleton = Skeleton.split(self.traced.result.fill(placeholders).result)
        if len(results) == len(placeholders):
            model = AnalysedModel(dataclasses.replace(self.traced, result=skeleton))
            model.channels = self.channels
            return model
        program = dataclasses.replace(self.program, outputs=self.program.outputs[: len(results)])
        program = drop_dead_code(program, keep_effects=True)
        return AnalysedModel(Traced(program, self.params, self.args, skeleton))

    @functools.cached_property
    def flow(self) -> Dataflow:
        """The program's steps, inside all its loops and calls too."""
        return Dataflow(self.program)

    @functools.cached_property
    def uses(self) -> ParameterUses:
        """All that is done with each floating parameter of two or more axes."""
        return ParameterUses(self.traced, self.flow)

    @functools.cached_property
    def uses_with_vectors(self) -> ParameterUses:
        """The same for biases and scales too. It has the same steps, but layers of its own."""
        return ParameterUses(self.traced, self.flow, min_ndim=1)

    @property
    def activations(self) -> set[Value]:
        """The values that depend on the arguments, or on a loop's state."""
        return self.uses.activations

    @property
    def linear_layers(self) -> list[LinearLayer]:
        """Each use of a parameter as the matrix of a matmul, in execution order."""
        return self.uses.layers

    def layers_of(self, path: str) -> list[LinearLayer]:
        """The linear layers of one parameter. `uses.why_not_followed` says if one may be hidden."""
        return self.uses.layers_of(path)

    def axes_of(self, path: str) -> Axes | None:
        """A parameter's axes in its first layer with an activation, or else in its first."""
        layers = self.layers_of(path)
        for layer in layers:
            if layer.has_activation_operand:
                return layer.axes
        return layers[0].axes if layers else None

    @functools.cached_property
    def residual_branches(self) -> list[ResidualBranch]:
        """Each sum of a stream and a branch, in execution order, inside loops and remats too."""
        return find_residual_branches(self.uses)

    def branch_of(self, layer: LinearLayer) -> ResidualBranch | None:
        """The first residual branch that ends in this layer's matmul."""
        for branch in self.residual_branches:
            if branch.layer.step is layer.step:
                return branch
        return None

    @functools.cached_property
    def channels(self) -> ChannelAnalysis:
        """The coupled channels, and the steps that `shrink` and `permute_channels` follow."""
        return ChannelAnalysis(self.traced)


def analyse(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    inline: Collection[str] = PLAIN_CALLS,
    keep_effects: bool = False,
) -> AnalysedModel:
    """Traces `fn(params, *args)` once, from shapes alone. The arguments are those of `trace`."""
    return AnalysedModel(trace(fn, params, *args, inline=inline, keep_effects=keep_effects))
