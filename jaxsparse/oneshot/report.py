"""What one-shot pruning returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxsparse.core.tables import table_lines
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.registry import Registry
from jaxsparse.oneshot.fitting import ReconstructionError


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """How pruning went for one weight.

    Attributes:
        error: ‖X (new − W)‖² / ‖X W‖² on the calibration inputs X, as the pruned model gives them.
            W is the weight that the solver was given: with `correct_drift`, the refitted one. None
            if it was not calibrated. For `Wanda` on more than 1,024 inputs it is an estimate.
        time: Seconds to collect its statistics and to solve, compilation included.
        fallback: What was done instead of a plain calibration, and why. None if all went well.
        tokens: The rows of X, over all the slices of a stack.
        slice_errors: The error of each slice of a stack, such as scanned layers or experts.
    """

    error: float | None
    time: float
    fallback: str | None = None
    tokens: int = 0
    slice_errors: tuple[float | None, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class OneShotResult:
    """The pruned model. It prints as a table of its layers.

    Attributes:
        params: The pruned params, with the container, the dtypes and the shardings of the old.
        masks: Their masks.
        layers: A report for each pruned weight, by path, in the order of pruning.
        registry: The layouts that were traced, for `check`, `summary` and the like.
    """

    params: Any
    masks: Masks
    layers: dict[str, LayerReport]
    registry: Registry | None = None

    def __repr__(self) -> str:
        header = "path", "tokens", "error", "seconds", "fallback"
        rows = []
        for path, layer in self.layers.items():
            error = "" if layer.error is None else f"{layer.error:.3g}"
            rows.append(
                (path, f"{layer.tokens:,}", error, f"{layer.time:.2f}", layer.fallback or "")
            )
        return "\n".join(table_lines(header, rows, right=["tokens", "error", "seconds"]))


class SliceReport(NamedTuple):
    """How pruning went for one slice of a weight."""

    reconstruction: ReconstructionError
    seconds: float
    fallback: str | None


def layer_report(slices: Sequence[SliceReport]) -> LayerReport:
    """The report on a weight, from those on its slices in order."""
    slices_by_fallback: dict[str, list[int]] = {}
    for number, report in enumerate(slices):
        if report.fallback:
            slices_by_fallback.setdefault(report.fallback, []).append(number)
    fallbacks = []
    for fallback, numbers in slices_by_fallback.items():
        applies_to_all = len(numbers) == len(slices)
        fallbacks.append(fallback if applies_to_all else f"{fallback} (slices {numbers})")

    whole = ReconstructionError.summed([report.reconstruction for report in slices])
    return LayerReport(
        error=whole.error,
        time=sum(report.seconds for report in slices),
        fallback="; ".join(fallbacks) or None,
        tokens=whole.tokens,
        slice_errors=tuple(report.reconstruction.error for report in slices),
    )
