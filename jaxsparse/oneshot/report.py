"""What one-shot pruning returns."""

import dataclasses
from typing import Any

from jaxsparse.core.messages import printable
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.registry import Registry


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
        width = max(map(len, ["path", *map(printable, self.layers)]))
        lines = [f"{'path':<{width}}  {'tokens':>10}  {'error':>9}  {'seconds':>8}  fallback"]
        for path, layer in self.layers.items():
            error = "" if layer.error is None else f"{layer.error:.3g}"
            cells = f"{layer.tokens:>10,}  {error:>9}  {layer.time:>8.2f}  {layer.fallback or ''}"
            lines.append(f"{printable(path):<{width}}  {printable(cells)}".rstrip())
        return "\n".join(lines)
