"""Cutting a model into blocks at the sums of its residual stream."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxsparse.calibration.matrix_view import Layer
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.residual import ResidualBranch


class BlockPlan(NamedTuple):
    """All that is computed between two sums of the residual stream.

    Attributes:
        output: The later sum.
        ops: The operations of the outermost program that lie between.
        layers: The calibrated layers among them, in the order of their stages.
    """

    output: Value
    ops: frozenset[Op]
    layers: tuple[Layer, ...]


def plan_blocks(
    model: AnalysedModel,
    branches_per_block: int,
    layers_in: Mapping[Op, set[Layer]],
    stages: list[list[Layer]],
) -> list[BlockPlan]:
    """Blocks of that many branches, from the stream's first branch to its last.

    Every block ends at a later stage than the one before. So blocks that share their weights are
    one, and one without a calibrated layer is left out.
    """
    branches = _outermost_branches(model)
    if not branches:
        return []
    stage_of = {}
    for index, stage in enumerate(stages):
        stage_of.update(dict.fromkeys(stage, index))

    blocks: list[BlockPlan] = []
    before = model.flow.ancestors([branches[0].stream])
    for start in range(0, len(branches), branches_per_block):
        output = branches[start : start + branches_per_block][-1].result
        inside = model.flow.ancestors([output]) - before
        before |= inside
        ops = {op for op in model.program.ops if not inside.isdisjoint(op.outputs)}
        layers: set[Layer] = set()
        for op in ops:
            layers.update(layers_in.get(op, ()))
        if not layers:
            continue
        if blocks and max(map(stage_of.__getitem__, layers)) <= stage_of[blocks[-1].layers[-1]]:
            previous = blocks.pop()
            ops.update(previous.ops)
            layers.update(previous.layers)
        in_order = tuple(layer for layer in stage_of if layer in layers)
        blocks.append(BlockPlan(output, frozenset(ops), in_order))
    return blocks


def _outermost_branches(model: AnalysedModel) -> list[ResidualBranch]:
    """Those that lie in no loop and in no other branch, as a low-rank update's sum does."""
    branches = []
    nested: set[Value] = set()
    for branch in reversed(model.residual_branches):
        if not branch.step.scopes and branch.result not in nested:
            branches.append(branch)
            nested |= model.flow.ancestors([branch.output]) - model.flow.ancestors([branch.stream])
    return branches[::-1]
