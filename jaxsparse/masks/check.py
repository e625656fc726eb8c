"""Whether weights satisfy a spec."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.checks import check_outside_jit
from jaxsparse.core.messages import printable
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.masks import budgets
from jaxsparse.masks.apply import require_values, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Target, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.masks.sparsity import density


@dataclasses.dataclass(frozen=True, repr=False)
class CheckResult:
    """The verdict of `check`: truthy when nothing failed. Iterating gives the failed paths.

    Attributes:
        failures: For each weight that does not satisfy the spec, why not.
        checked: The paths of all the weights that were checked.
        notes: Parts of the spec that had no effect, and results that rest on guessed axes.
        unchecked: For each leaf that may be a weight of the spec but could not be judged, why not.
    """

    failures: dict[str, str]
    checked: tuple[str, ...]
    notes: tuple[str, ...] = ()
    unchecked: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        """The paths that failed."""
        return list(self.failures)

    def __bool__(self) -> bool:
        return not self.failures

    def __iter__(self) -> Iterator[str]:
        return iter(self.failures)

    def __repr__(self) -> str:
        passed = len(self.checked) - len(self.failures)
        lines = [f"{passed} of {len(self.checked)} weights satisfy the spec."]
        lines += [f"  {path}: {why}" for path, why in self.failures.items()]
        if self.unchecked:
            lines += ["Not checked:", *(f"  {path}: {why}" for path, why in self.unchecked.items())]
        return "\n".join(map(printable, [*lines, *self.notes]))


def check(
    params: PyTree,
    spec: Spec,
    *,
    registry: Registry | None = None,
    prior: Mapping[str, Any] | None = None,
) -> CheckResult:
    """Checks that the zeros of the weights satisfy a spec. Extra zeros are allowed.

    `prior` is the one that they were pruned with. It matters only to ERK, whose shares it moves.

    >>> js.check({"kernel": jnp.array([[1.0], [2.0], [3.0], [0.0]])}, js.NM(2, 4))
    0 of 1 weights satisfy the spec.
      kernel: not NM(n=2, m=4); 25.0% zeros
    """
    weights = flatten(params)
    check_outside_jit("js.check", weights, "Under jit, use pattern.check(array).")
    plan = make_plan(params, spec, registry, warn=False)
    require_values({path: weights[path] for path in plan.targets})
    validate_masks(prior or {}, params, what="prior mask")
    prior = {path: unpack(mask) for path, mask in (prior or {}).items()}
    failures: dict[str, str] = {}
    alone = dict(plan.targets)
    for targets in plan.by_rule():
        if targets[0].rule.spread != "uniform":
            failures |= _shared_failures([alone.pop(each.path) for each in targets], weights, prior)
    for path, target in alone.items():
        if not target.pattern.check(weights[path], target.layout):
            failures[path] = f"not {target.pattern}; {1 - density(weights[path]):.1%} zeros"
    in_order = {path: failures[path] for path in plan.targets if path in failures}
    return CheckResult(in_order, tuple(plan.targets), plan.shortfalls, plan.overlooked)


def _shared_failures(
    targets: Sequence[Target], weights: Mapping[str, Any], prior: Mapping[str, Any]
) -> dict[str, str]:
    """The failures among the targets of a global or an ERK rule."""
    units = [budgets.units_of(each)[1] for each in targets]
    live = [budgets.live_units(each, weights[each.path]).exact() for each in targets]
    zeros = [size - count for size, count in zip(units, live, strict=True)]
    if targets[0].rule.spread == "global":
        found = sum(int(each.sum()) for each in zeros)
        asked = budgets.total_units(targets)[1]
        why = f"its rule's weights together have {found:,} units pruned, not {asked:,}"
        return {target.path: why for target in targets if found < asked}
    keeps = budgets.kept_counts(targets, prior)
    shares = [size - keep.exact() for size, keep in zip(units, keeps, strict=True)]
    hint = "" if prior else " (if it was pruned with prior=, pass that)"
    return {
        target.path: f"{found.sum():,} units are pruned, and its ERK share is {share.sum():,}{hint}"
        for target, found, share in zip(targets, zeros, shares, strict=True)
        if np.any(found < share)
    }
