"""What an analysed model knows of its channels."""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from jaxsparse.ir.coupling.channels import CoupledChannels, find_outer_and_inner
from jaxsparse.ir.coupling.constraints import Constraint, removal_constraints
from jaxsparse.ir.coupling.slices import channel_flow
from jaxsparse.ir.coupling.weight_axes import LostAxis, WeightAxis, lost_axes, weight_axes
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.ir.uses import ParameterUses


class Couplings(NamedTuple):
    """The channels of a model's layers that would have to be removed together.

    Attributes:
        outer: Hidden units, heads, and the groups of a convolution or of grouped-query attention.
        inner: The channels or the query heads inside such groups.
    """

    outer: list[CoupledChannels]
    inner: list[CoupledChannels]


class ChannelAnalysis:
    """The channels of one traced model. Each part is found when it is first asked for.

    Its steps are its own, since every slice is written plainly first. The params, the arguments
    and the outputs are the values of the trace.
    """

    def __init__(self, traced: Traced) -> None:
        self._traced = traced

    @functools.cached_property
    def flow(self) -> Dataflow:
        return channel_flow(self._traced.program)

    @functools.cached_property
    def uses(self) -> ParameterUses:
        return ParameterUses(self._traced, self.flow)

    @functools.cached_property
    def weights(self) -> dict[str, Value]:
        """The parameters that can have a mask: the real floating ones of two or more axes."""
        matrices = self.uses.params.items()
        return {path: v for path, v in matrices if jnp.issubdtype(v.dtype, jnp.floating)}

    @functools.cached_property
    def weight_axes(self) -> list[WeightAxis]:
        """Where the axes of the weights meet the indices of matmuls and lookups, in order."""
        return weight_axes(self.uses, self.weights)

    @functools.cached_property
    def lost_axes(self) -> list[LostAxis]:
        """The indices of layers that are made from weights, but that no mask can reach."""
        return lost_axes(self.uses, self.weights, {axis.index for axis in self.weight_axes})

    @functools.cached_property
    def couplings(self) -> Couplings:
        """The coupled channels of the layers, with what keeps masks from removing them."""
        flow = self.flow
        read = [axis.index for axis in self.weight_axes if axis.side == "reads"]
        made = [axis.index for axis in self.weight_axes if axis.side != "reads"]
        constraints: list[Constraint] = []
        for lost in self.lost_axes:
            if lost.index.kind is IndexKind.SUMMED:
                constraints.append((lost.index, lost.obstacle))
        constraints += removal_constraints(self._traced, flow, self.uses.activations, set(read))

        siblings = [axis.sibling_indices for axis in self.weight_axes]
        outer, inner = find_outer_and_inner(
            flow,
            self._traced.params,
            constraints,
            through=made + read + [lost.index for lost in self.lost_axes],
            sibling_indices=[indices for indices in siblings if len(indices) > 1],
            ignored=flow.readers.keys() - flow.descendants(flow.program.inputs),
        )
        return Couplings(outer, inner)
