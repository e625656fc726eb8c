"""Recognising LoRA's factors, whose rank looks like any other hidden layer."""

import re
from collections.abc import Iterable

from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.program import Value
from jaxsparse.ir.residual import ResidualBranch, find_residual_branches, only_scales
from jaxsparse.ir.uses import ParameterUses

_NAME = re.compile(r"(?<![A-Za-z])(lora|LoRA|Lora|LORA)(?![a-z])")


def first_factors(uses: ParameterUses) -> set[str]:
    """The weights that are named after LoRA, or are the `a` of `x @ w + x @ a @ b * scale`."""
    found = set()
    branches = find_residual_branches(uses)
    for first in uses.layers:
        second = _second_factor(uses, first)
        if second is None:
            continue
        if _NAME.search(first.path) or _has_base(uses, branches, first, second):
            found.add(first.path)
    return found


def _second_factor(uses: ParameterUses, first: LinearLayer) -> Step | None:
    """The matmul by a weight that alone reads a layer's result, with nothing but scales between."""
    reader = uses.flow.only_reader(first.output)
    while reader is not None and only_scales(uses, reader[0]):
        reader = uses.flow.only_reader(reader[0].results[0])
    if reader is None:
        return None
    step, _ = reader
    has_weight = not uses.activations.issuperset(step.operands)
    return step if step.kind == "matmul" and has_weight else None


def _has_base(
    uses: ParameterUses, branches: Iterable[ResidualBranch], first: LinearLayer, second: Step
) -> bool:
    """Whether the second factor's result is added to that of a matmul with the first's input."""
    inputs = _unscaled(uses, [first.activation])
    for branch in branches:
        if second in branch.terms:
            for base in branch.terms - {second}:
                if inputs & _unscaled(uses, base.operands):
                    return True
    return False


def _unscaled(uses: ParameterUses, values: Iterable[Value]) -> set[Value]:
    """The activations among some values, and those that they are moved or scaled from."""
    found = uses.activations.intersection(values)
    for value in list(found):
        step = uses.flow.writers.get(value)
        if step is not None and only_scales(uses, step):
            found |= _unscaled(uses, step.operands)
    return found
