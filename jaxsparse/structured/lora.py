"""Recognising LoRA's factors, whose rank looks like any other hidden layer."""

import re
from collections.abc import Collection

from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.primitives import SUMS
from jaxsparse.ir.program import Value
from jaxsparse.ir.uses import ParameterUses

_NAME = re.compile(r"(?<![A-Za-z])(lora|LoRA|Lora|LORA)(?![a-z])")


def is_first_factor(uses: ParameterUses, path: str) -> bool:
    """Whether a weight is named after LoRA, or is the `a` of `x @ w + x @ a @ b * scale`."""
    for use in uses.usages[path].uses if path in uses.usages else ():
        second = _next_step(uses, use.step.results[0])
        if second is None or second.kind != "product" or uses.data.issuperset(second.operands):
            continue
        if _NAME.search(path):
            return True
        total = _next_step(uses, second.results[0])
        if total is not None and total.op.name in SUMS:
            sources = _unscaled(uses, use.activation)
            bases = _products_added(uses, total.results[0]) - {second}
            if any(_overlap(uses, base.operands, sources) for base in bases):
                return True
    return False


def _is_linear(uses: ParameterUses, step: Step) -> bool:
    """Whether it only moves, casts or scales one activation."""
    is_scale = step.op.name in ("mul", "div") and not uses.data.issuperset(step.operands)
    return is_scale or (step.preserves_values and len(step.operands) == len(step.results) == 1)


def _next_step(uses: ParameterUses, value: Value) -> Step | None:
    """The one step that goes on from a value and does more than move or scale it."""
    while (reader := uses.flow.only_reader(value)) and _is_linear(uses, reader[0]):
        value = reader[0].results[0]
    return reader[0] if reader else None


def _unscaled(uses: ParameterUses, value: Value) -> set[Value]:
    """An activation, and those that it is moved or scaled from."""
    step = uses.flow.writers.get(value)
    earlier = step.operands if step and _is_linear(uses, step) else ()
    return {value}.union(*(_unscaled(uses, each) for each in earlier if each in uses.data))


def _overlap(uses: ParameterUses, operands: Collection[Value], sources: set[Value]) -> bool:
    return any(_unscaled(uses, value) & sources for value in operands if value in uses.data)


def _products_added(uses: ParameterUses, value: Value) -> set[Step]:
    """The products that are terms of a sum, and that nothing else reads."""
    step = uses.flow.writers.get(value)
    if step is None or step.kind == "product":
        return {step} if step else set()
    is_sum = step.op.name in SUMS or _is_linear(uses, step)
    terms = [term for term in step.operands if is_sum and uses.flow.only_reader(term)]
    return set().union(*(_products_added(uses, term) for term in terms))
