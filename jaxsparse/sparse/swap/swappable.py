"""Which of a model's weights can be multiplied in sparse form."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxsparse.core.layout import Axes
from jaxsparse.core.messages import listing
from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.sharding import with_shape
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.rewritten import earlier_rewrites, trace_call
from jaxsparse.sparse.accelerated import Accelerated
from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.report import AccelerationReport, WeightReport
from jaxsparse.sparse.swap.program import SparseProgram
from jaxsparse.structured.obstacles import RewriteWarning


def analyse_call(fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...]) -> AnalysedModel:
    """The model for `Swappable`: with the updates of its NNX variables, and earlier rewrites."""
    return AnalysedModel(trace_call(with_updates(fn), params, *args))


class Swappable:
    """What the program of `fn(params, *args)` does with some of its weights. It needs only shapes.

    Attributes:
        paths: The weights to consider, in the order of the params.
        types: The shape and the dtype of every array of the params.
        axes: The axes of each weight that is in a matmul.
        layers: Those matmuls.
        reasons: Why a weight cannot be swapped, by path.
    """

    def __init__(
        self, fn: Callable[..., Any], params: PyTree, model: AnalysedModel, chosen: Collection[str]
    ) -> None:
        self._fn = fn
        self._earlier = earlier_rewrites(model.traced)
        leaves = flatten(params)
        self.types = {path: with_shape(leaves[path], v.shape) for path, v in model.params.items()}
        self.paths = [path for path in model.params if path in chosen]
        self.axes: dict[str, Axes] = {}
        without_axes = {}
        for path in self.paths:
            axes = model.axes_of(path)
            if axes is None:
                why = model.uses.why_no_axes(path) or "is in no matmul"
                without_axes[path] = f"it {why}"
            else:
                self.axes[path] = axes
        program = SparseProgram(model, self.axes)
        self.layers = program.layers
        self.reasons = program.unpacked | without_axes

    def accelerated(
        self, reports: Mapping[str, WeightReport], implementation: Implementation
    ) -> Accelerated:
        """The function, in which each weight is sparse unless its report has a reason."""
        axes = {path: self.axes[path] for path, report in reports.items() if not report.reason}
        if not axes:
            reasons = (f"{path}: {report.reason}" for path, report in reports.items())
            why = f".{listing(reasons)}" if reports else ", as none has a mask."
            warnings.warn(f"No weight was made sparse{why}", RewriteWarning, stacklevel=4)
        report = AccelerationReport(reports)
        return Accelerated(self._fn, self.types, axes, implementation, report, self._earlier)
