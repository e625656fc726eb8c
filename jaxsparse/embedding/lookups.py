"""Finding where a traced function reads rows of its tables, and refusing any other use."""

from collections.abc import Mapping, Sequence

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.lookups import Lookup, reads_whole_rows
from jaxsparse.ir.primitives import GRADIENT_STOPS
from jaxsparse.ir.program import Op, Program, Value


def find_lookups(program: Program, tables: Mapping[str, Value]) -> list[Lookup]:
    """Every lookup of the tables. Any other use would make the gradient dense, and is refused."""
    lookups = []

    def rule(step: Step, paths: list[str | None]) -> Sequence[str | None]:
        if step.kind == "copy" and step.preserves_values:
            return [] if step.op.name in GRADIENT_STOPS else paths
        if paths[0] is None or not reads_whole_rows(step.op):
            raise ValueError(_refusal(next(filter(None, paths)), step.op))
        lookups.append(Lookup(paths[0], step.op))
        return []

    # The rows become inputs of the program, which those of a loop or a branch cannot be.
    flow = Dataflow(program, enters=lambda op: False)
    flow.forward({value: path for path, value in tables.items()}, rule)
    return lookups


def _refusal(path: str, op: Op) -> str:
    if op.bodies:
        return (
            f"The table {path!r} is passed into a `{op.name}` at {op.source}, where its lookups "
            "cannot be followed. Look the rows up first, and pass those in."
        )
    return (
        f"The table {path!r} is used by `{op.name}` at {op.source}, which is not a lookup of whole "
        "rows, so its gradient would be dense. Look the rows up first and work on those; wrap the "
        "table in jax.lax.stop_gradient there; or leave it out of `tables` to train it densely."
    )
