"""The FLOPs of a program's steps, with loops and branches counted in."""

import math

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.primitives import flops_of
from jaxsparse.ir.program import Call, Cond, Op, Program, Scan, While

_KERNELS = frozenset({"ffi_call", "io_callback", "pallas_call", "pure_callback"})


def flops_by_step(flow: Dataflow) -> dict[Step, int]:
    """The FLOPs of each step that has any, over all the times that it runs."""
    runs = _runs(flow.program)
    counts = {}
    for step in flow.steps:
        if step.crossing or step.op not in runs:
            continue
        once = _flops(Program((), (step.op,), ()))  # The flow may not enter its bodies.
        if once and runs[step.op]:
            counts[step] = once * runs[step.op]
    return counts


def uncounted_work(program: Program) -> list[str]:
    """The places whose FLOPs cannot all be counted, and why."""
    found = []
    for op in program.walk():
        has_matmuls = any(map(_flops, op.bodies))
        if isinstance(op, While) and has_matmuls:
            found.append(f"{op.place} counts as one step, since the data decides their number")
        elif op.name in _KERNELS or (has_matmuls and not _runs_its_bodies(op)):
            found.append(f"{op.place} runs code that cannot be read, and counts as nothing")
    return found


def uneven_branches(program: Program) -> list[str]:
    """The places whose FLOPs depend on the branch that the data takes."""
    found = []
    for op in program.walk():
        if isinstance(op, Cond) and len(set(map(_flops, op.bodies))) > 1:
            found.append(f"{op.place} counts as its costliest branch")
    return found


def _flops(program: Program) -> int:
    return sum(flops_of(op) * count for op, count in _runs(program).items())


def _runs(program: Program, times: int = 1) -> dict[Op, int]:
    """How often each operation runs. Those in the cheaper branches of a `cond` are absent."""
    runs = {}
    for op in program.ops:
        runs[op] = times
        if isinstance(op, Cond):
            runs |= _runs(max(op.bodies, key=_flops), times)
        elif _runs_its_bodies(op):
            for body in op.bodies:
                runs |= _runs(body, times * _repeats(op))
    return runs


def _runs_its_bodies(op: Op) -> bool:
    """Whether it is known how often the bodies run."""
    return isinstance(op, Call) or op.name == "shard_map"


def _repeats(op: Op) -> int:
    if op.name == "shard_map":
        mesh = op.params["mesh"]
        manual = op.params.get("manual_axes") or op.params.get("newly_manual_axes")
        return math.prod(mesh.shape[axis] for axis in manual or mesh.axis_names)
    return op.length if isinstance(op, Scan) else 1
