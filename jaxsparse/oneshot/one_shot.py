"""`one_shot`: from a function, its params and some batches to a pruned model."""

import dataclasses
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.core.sharding import is_traced
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.masks import scores
from jaxsparse.masks.apply import Masks, require_values, validate_masks
from jaxsparse.masks.make import Scorer, execute
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, Target, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.oneshot.calibration.batches import read_batches
from jaxsparse.oneshot.calibration.collect import Calibration, Options, trace_batches
from jaxsparse.oneshot.calibration.layer_inputs import Layer
from jaxsparse.oneshot.calibration.mistakes import warn_of_few_tokens, warn_of_mistakes
from jaxsparse.oneshot.fitting import ReconstructionError, fit
from jaxsparse.oneshot.report import LayerReport, OneShotResult
from jaxsparse.oneshot.solvers.admm import ADMM
from jaxsparse.oneshot.solvers.base import Solver, all_finite
from jaxsparse.oneshot.solvers.matrix_view import MatrixView, for_matrix
from jaxsparse.oneshot.state import PruningState, beside, take
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.ranked import RankedPattern

_log = logging.getLogger("jaxsparse")


def one_shot(
    fn: Callable[[Any, Any], Any],
    params: PyTree,
    batches: Iterable[Any],
    spec: Spec,
    *,
    solver: Solver = ADMM(),  # noqa: B008 (it is immutable)
    valid: Callable[[Any], Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
    offload: bool = False,
    donate: bool = False,
    progress: bool = True,
) -> OneShotResult:
    """Prunes a trained model so that its layers' outputs on some data change as little as they can.

    Each weight's inputs are found in the jaxpr of `fn`, so the model needs no change. Layers are
    pruned in the order of execution, each on the outputs of the pruned ones before it, in a few
    forward passes whatever the depth. A weight that cannot be calibrated is pruned by magnitude,
    with the reason in its report and in a `PruningWarning`.

    Args:
        fn: `fn(params, batch)` runs the model, for inference. It may return anything.
        params: Any tree of arrays. It is left as it is. NumPy arrays and memory maps stay on the
            host, with their masks, and visit the device only while they are needed.
        batches: Calibration data, as any iterable. It is read once. Batches may differ in shape,
            but each shape is compiled anew.
        spec: A pattern, a `Rule`, or a list of rules.
        solver: `ADMM()`, `SparseGPT()`, `Wanda()`, or a `Solver` of your own.
        valid: `valid(batch)` gives a bool array over the batch's leading axes that is True at real
            tokens. Padding is then left out of the statistics. For inputs with padding of their
            own, as in an encoder-decoder, it gives a dict of them under the batch's keys.
        prior: Earlier masks. What they prune stays pruned, and counts toward the sparsity.
        registry: Exclusions, pruning functions and layouts. Other layouts are read from `fn`.
        offload: Whether activations wait in host memory, with one batch at a time on the device.
        donate: Whether NumPy weights may be overwritten, so that no second copy of them is held.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Returns:
        The pruned `params`, their `masks`, and a report on the `layers`.

    >>> params = {"w": jax.random.normal(jax.random.key(0), (8, 4))}
    >>> batches = [jax.random.normal(jax.random.key(1), (64, 8))]
    >>> result = js.one_shot(lambda p, x: x @ p["w"], params, batches, js.NM(2, 4))
    >>> js.density(result.params), result.layers["w"].tokens
    (0.5, 64)
    """
    if isinstance(solver, type) or not isinstance(solver, Solver):
        raise TypeError(
            f"solver={solver!r} is not a solver. Give js.ADMM(), js.SparseGPT(), js.Wanda(), or an "
            "object with a method solve(weight, gram, pattern, prior=None)."
        )
    if is_traced(params):
        raise TypeError("one_shot compiles its own steps and reports on them. Call it outside jit.")
    validate_masks(prior or {}, params, what="prior mask")
    groups = trace_batches(fn, params, read_batches(batches, valid))
    registry = read_layouts(groups[0].uses, params, registry, doubt_unused=False)
    plan = make_plan(params, spec, registry)
    leaves = flatten(params)
    _check_targets(plan, leaves)

    prior = {path: beside(unpack(mask), leaves[path]) for path, mask in (prior or {}).items()}
    views = {
        path: MatrixView(target.shape, target.layout.resolve(len(target.shape)))
        for path, target in plan.targets.items()
        if target.prune_fn is None
    }
    correct_drift = getattr(solver, "correct_drift", False)
    sketch = getattr(solver, "diagonal_only", False)
    calibration = Calibration(groups, views, Options(correct_drift, sketch, offload))
    warn_of_mistakes(groups[0].traced.program, params, calibration)
    pruner = _Pruner(plan, leaves, prior, views, calibration, solver, donate)
    reports = pruner.run(progress)
    if fallbacks := [f"{p}: {reports[p].fallback}" for p in views if reports[p].fallback]:
        message = f"one_shot could not calibrate some weights in full.{listing(fallbacks)}"
        warnings.warn(message, PruningWarning, stacklevel=2)
    warn_of_few_tokens(pruner.counts)

    masks = {path: pruner.model.masks[path] for path in leaves if path in pruner.model.masks}
    new = {path: pruner.model.weights[path] for path in masks}
    return OneShotResult(replace_leaves(params, new), masks, reports, registry)


def _check_targets(plan: Plan, leaves: Mapping[str, Any]) -> None:
    for path, target in plan.targets.items():
        if target.rule.score is not scores.magnitude and target.prune_fn is None:
            raise ValueError(
                f"{target.rule} has a score, but in one_shot the solver ranks the weights. "
                "Leave the score out, or use js.prune."
            )
        require_values({path: leaves[path]})
        if not all_finite(leaves[path]):
            raise ValueError(
                f"{path!r} holds NaN or infinity, so it cannot be pruned. Training may have "
                "diverged: go back to an earlier checkpoint."
            )


class _SliceReport(NamedTuple):
    """How pruning went for one slice of a weight."""

    reconstruction: ReconstructionError
    seconds: float
    fallback: str | None


class _Pruner:
    def __init__(
        self,
        plan: Plan,
        dense: Mapping[str, Any],
        prior: Masks,
        views: Mapping[str, MatrixView],
        calibration: Calibration,
        solver: Solver,
        donate: bool,
    ) -> None:
        self.counts: list[tuple[str, int, int]] = []
        self._donate = donate
        self.model = PruningState(dense, prior, views)
        self._plan, self._dense, self._prior, self._views = plan, dense, prior, views
        self._calibration, self._solver = calibration, solver
        self._budgets: Masks = {}
        self._reports: dict[str, dict[int, _SliceReport]] = {}

    def run(self, progress: bool) -> dict[str, LayerReport]:
        done = self._prune_without_data()
        stages = [
            [each for each in stage if each.path not in done]
            for stage in self._calibration.stages()
        ]
        with progress_bar("Pruning", sum(map(len, stages)), quiet=not progress) as advance:
            for stage in filter(None, stages):
                advance(0, note=stage[0].path)
                self._prune_stage(stage)
                if self._donate:
                    self.model.overwrite_dense(but=self._calibration.dense_paths_needed())
                advance(len(stage))
        return {path: _report(outcomes) for path, outcomes in self._reports.items()}

    def _prune_without_data(self) -> set[str]:
        """Prunes what cannot be calibrated first, so that the other layers adapt to it."""
        targets, start = self._plan.targets, time.perf_counter()
        reasons = {
            p: f"pruned by magnitude: {why}" for p, why in self._calibration.problems().items()
        }
        reasons |= {p: "pruned by its prune_fn" for p, target in targets.items() if target.prune_fn}
        # Magnitudes also decide how a budget that spans layers is shared among them.
        needed = {p: t for p, t in targets.items() if p in reasons or t.rule.spread != "uniform"}
        scorer = Scorer(self._dense, None, None, {})
        self._budgets, new = execute(Plan(needed, {}), scorer, self._prior)
        seconds = (time.perf_counter() - start) / max(len(needed), 1)
        for path, reason in reasons.items():
            self.model.set(path, new.get(path, self._dense[path]), self._budgets[path])
            self._reports[path] = {0: _SliceReport(ReconstructionError(), seconds, reason)}
        return set(reasons)

    def _prune_stage(self, stage: list[Layer]) -> None:
        start = time.perf_counter()
        statistics = self._calibration.collect(stage, self.model.weights, self._dense)
        jax.block_until_ready([list(parts.values()) for parts in statistics.values()])
        shared = (time.perf_counter() - start) / len(stage)
        for layer in stage:
            start = time.perf_counter()
            weight, prior = self.model.take(layer)
            pattern = self._pattern(self._plan.targets[layer.path], layer.number)
            result = fit(layer.path, weight, statistics.pop(layer), pattern, prior, self._solver)
            self.model.put(layer, result.weight, result.mask)
            fallback = result.fallback or self._calibration.caveat(layer)
            self.counts.append((layer.path, result.reconstruction.tokens, len(weight)))
            seconds = shared + time.perf_counter() - start
            outcome = _SliceReport(result.reconstruction, seconds, fallback)
            self._reports.setdefault(layer.path, {})[layer.number] = outcome
            error = math.nan if result.reconstruction.error is None else result.reconstruction.error
            name = printable(layer.path)
            _log.info("%s, slice %d: error %.3g in %.1f s", name, layer.number, error, seconds)

    def _pattern(self, target: Target, index: int) -> Pattern:
        view = self._views[target.path]
        if target.rule.spread == "uniform":
            return for_matrix(target.pattern, view)
        pattern, one = cast(RankedPattern, target.pattern), view.one_slice
        mask = one.unfold(take(self._budgets[target.path], index, view))
        kept = np.asarray(pattern.ranking(mask, one.layout, mask).prior)
        sparsity = 1 - np.count_nonzero(kept) / kept.size
        return for_matrix(dataclasses.replace(pattern, sparsity=sparsity), view)


def _report(by_index: Mapping[int, _SliceReport]) -> LayerReport:
    outcomes = [by_index[index] for index in sorted(by_index)]
    slices: dict[str, list[int]] = {}
    for index, outcome in enumerate(outcomes):
        if outcome.fallback:
            slices.setdefault(outcome.fallback, []).append(index)
    fallback = "; ".join(
        why if len(indices) == len(outcomes) else f"{why} (slices {indices})"
        for why, indices in slices.items()
    )
    reconstructions = [outcome.reconstruction for outcome in outcomes]
    whole, seconds = (
        ReconstructionError.summed(reconstructions),
        sum(outcome.seconds for outcome in outcomes),
    )
    errors = tuple(reconstruction.error for reconstruction in reconstructions)
    return LayerReport(whole.error, seconds, fallback or None, whole.tokens, errors)
