"""`one_shot`: from a function, its params and some batches to a pruned model."""

import dataclasses
import functools
import logging
import math
import time
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, cast

import numpy as np

from jaxsparse.calibration.batches import read_batches, trace_batches
from jaxsparse.calibration.collect import Options
from jaxsparse.calibration.curvature import NamedLoss, check_loss
from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.calibration.mistakes import (
    TokenCount,
    require_no_nan_leaves,
    warn_of_few_tokens,
    warn_of_mistakes,
)
from jaxsparse.calibration.stages import Calibration, Stage
from jaxsparse.calibration.state import PruningState, take
from jaxsparse.core.checks import check_finite, check_outside_jit
from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.core.nnx_state import for_inference
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.progress import layers_per_block
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.masks import scores
from jaxsparse.masks.apply import Masks, beside, require_values, validate_masks
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.make import Scorer, execute
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.oneshot.fitting import Fit, LayerFitter, ReconstructionError
from jaxsparse.oneshot.output_scales import output_scales
from jaxsparse.oneshot.report import LayerReport, OneShotResult, SliceReport, layer_report
from jaxsparse.oneshot.solvers.admm import ADMM
from jaxsparse.oneshot.solvers.contract import Solver, SolverNeeds, check_solver, needs_of
from jaxsparse.oneshot.solvers.matrix_pattern import for_matrix
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.n_m import NM
from jaxsparse.patterns.ranked import RankedPattern, Unstructured
from jaxsparse.storage.saved_steps import next_step, steps_saved

_log = logging.getLogger("jaxsparse")


def one_shot(
    fn: Callable[[Any, Any], Any],
    params: PyTree,
    batches: Iterable[Any],
    spec: Spec,
    *,
    solver: Solver = ADMM(),  # noqa: B008 (it is immutable)
    loss: NamedLoss | None = None,
    valid: Callable[[Any], Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    keep_zeros: bool = True,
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
            host, with their masks, and visit the device only while they are needed. An NNX model
            runs in inference mode, and the new one is in the mode of the old.
        batches: Calibration data, as any iterable. It is read once. Batches may differ in shape,
            but each shape is compiled anew.
        spec: A pattern, a `Rule`, or a list of rules.
        solver: `ADMM()`, `SparseGPT()`, `Wanda()`, or a `Solver` of your own.
        loss: With `"kl"` for logits or `"mse"`, the outputs of a layer that matter more to that
            loss keep more of its weights. It takes eight backward passes, with the whole model on
            the device. It changes nothing where all outputs keep as many: for `NM`, and for a
            pattern or a `Wanda` with `per_output`.
        valid: `valid(batch)` gives a bool array over the batch's leading axes that is True at real
            tokens. Padding is then left out of the statistics. For inputs with padding of their
            own, as in an encoder-decoder, it gives a dict of them under the batch's keys.
        prior: Earlier masks. What they prune stays pruned, and counts toward the sparsity.
        keep_zeros: Whether the zeros of a weight that was plainly pruned before count as a prior.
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
    check_solver(solver)
    needs = needs_of(solver)
    if loss is not None:
        check_loss(loss)
    check_outside_jit("js.one_shot", params)
    validate_masks(prior or {}, params, what="prior mask")
    groups = trace_batches(fn, for_inference(params), read_batches(batches, valid))
    model = groups[0].model
    registry = read_layouts(model.uses, params, registry, doubt_unused=False)
    plan = make_plan(params, spec, registry)
    leaves = flatten(params)
    _check_targets(plan, leaves)
    require_no_nan_leaves(params)

    prior = {path: beside(unpack(mask), leaves[path]) for path, mask in (prior or {}).items()}
    zeros = earlier_masks(params, prior, registry, refitted=plan.targets) if keep_zeros else {}
    views = _matrix_views(plan)
    state = PruningState(leaves, views, prior, zeros)
    options = Options(needs.correct_drift, needs.diagonal_only, offload=offload)
    calibration = Calibration(groups, views, options)
    warn_of_mistakes(model.program, calibration)

    scales: dict[str, np.ndarray] = {}
    if loss is not None:
        ranked = _ranked_across_outputs(plan, views, calibration.skipped)
        compute = functools.partial(output_scales, groups, leaves, ranked, loss, progress)
        scales = next_step("output scales").result(compute)

    pruner = _Pruner(plan, views, state, solver, needs, scales)
    pruner.prune_without_data(calibration.skipped)
    cycle = layers_per_block(views)
    costs = calibration.costs()
    with progress_bar("Pruning", len(costs), not progress, cycle=cycle, costs=costs) as advance:
        for stage in calibration.stages(state, advance, restored=steps_saved()):
            for layer in stage.layers:
                pruner.prune(layer, stage)
            if donate:
                state.overwrite_dense(but=calibration.dense_paths_needed())

    reports = pruner.reports()
    fallbacks = [f"{path}: {reports[path].fallback}" for path in views if reports[path].fallback]
    if fallbacks:
        message = f"one_shot could not calibrate some weights in full.{listing(fallbacks)}"
        warnings.warn(message, PruningWarning, stacklevel=2)
    warn_of_few_tokens(pruner.counts)
    masks = {path: state.masks[path] for path in leaves if path in state.masks}
    weights = {path: state.weights[path] for path in masks}
    return OneShotResult(replace_leaves(params, weights), masks, reports, registry)


def _check_targets(plan: Plan, leaves: Mapping[str, Any]) -> None:
    for path, target in plan.targets.items():
        if target.rule.score is not scores.magnitude and target.prune_fn is None:
            raise ValueError(
                f"{target.rule} has a score, but in one_shot the solver ranks the weights. "
                "Leave the score out, or use js.prune."
            )
        require_values({path: leaves[path]})
        remedy = "Training may have diverged: go back to an earlier checkpoint."
        check_finite(repr(path), leaves[path], f"it cannot be pruned. {remedy}")


def _matrix_views(plan: Plan) -> dict[str, MatrixView]:
    """The weights that the solver is to prune: all but those with a function of their own."""
    views = {}
    for path, target in plan.targets.items():
        if target.prune_fn is None:
            views[path] = MatrixView(target.shape, target.layout.resolve(len(target.shape)))
    return views


def _ranked_across_outputs(
    plan: Plan, views: Mapping[str, MatrixView], skipped: Container[str]
) -> dict[str, MatrixView]:
    """The calibrated weights whose pattern may let one output keep more than another."""
    ranked = {}
    for path, view in views.items():
        pattern = plan.targets[path].pattern
        per_output = isinstance(pattern, Unstructured) and pattern.per_output
        if path not in skipped and not per_output and not isinstance(pattern, NM):
            ranked[path] = view
    return ranked


class _Pruner:
    """Prunes the layers of a state one at a time, and keeps a report on each.

    Attributes:
        counts: The tokens and the inputs of each layer that was calibrated.
    """

    def __init__(
        self,
        plan: Plan,
        views: Mapping[str, MatrixView],
        state: PruningState,
        solver: Solver,
        needs: SolverNeeds,
        scales: Mapping[str, np.ndarray],
    ) -> None:
        self.counts: list[TokenCount] = []
        self._targets = plan.targets
        self._views = views
        self._state = state
        self._solver = solver
        self._needs = needs
        self._scales = scales
        self._magnitude_masks: Masks = {}
        self._reports: dict[str, dict[int, SliceReport]] = {}

    def reports(self) -> dict[str, LayerReport]:
        reports = {}
        for path, by_slice in self._reports.items():
            reports[path] = layer_report([by_slice[number] for number in sorted(by_slice)])
        return reports

    def prune_without_data(self, skipped: Mapping[str, str]) -> None:
        """Prunes what cannot be calibrated. That comes first, so that the others adapt to it."""
        start = time.perf_counter()
        fallbacks = {path: f"pruned by magnitude: {reason}" for path, reason in skipped.items()}
        needed = {}
        for path, target in self._targets.items():
            if target.prune_fn:
                fallbacks[path] = "pruned by its prune_fn"
            # Magnitudes also decide how a budget that spans layers is shared among them.
            if path in fallbacks or target.rule.spread != "uniform":
                needed[path] = target

        state = self._state
        scorer = Scorer(state.dense, None, None, {})
        self._magnitude_masks, changed = execute(Plan(needed, {}), scorer, state.prior)
        seconds = (time.perf_counter() - start) / max(len(needed), 1)
        for path, fallback in fallbacks.items():
            state.set(path, changed.get(path, state.dense[path]), self._magnitude_masks[path])
            self._reports[path] = {0: SliceReport(ReconstructionError(), seconds, fallback)}

    def prune(self, layer: Layer, stage: Stage) -> None:
        """Prunes one layer of a stage with the solver."""
        start = time.perf_counter()

        def solve() -> Fit:
            weight, prior = self._state.take(layer)
            scales = self._scales[layer.path][layer.number] if layer.path in self._scales else None
            fitter = LayerFitter(layer.path, self._solver, self._needs, scales)
            fit = fitter.fit(weight, stage.statistics.pop(layer), self._pattern(layer), prior)
            return fit._replace(fallback=fit.fallback or stage.caveats.get(layer))

        weight, mask, sums, fallback = next_step(layer.path).result(solve)
        reconstruction = ReconstructionError(*sums)
        self._state.put(layer, weight, mask)

        seconds = stage.seconds / len(stage.layers) + time.perf_counter() - start
        report = SliceReport(reconstruction, seconds, fallback)
        self._reports.setdefault(layer.path, {})[layer.number] = report
        self.counts.append(TokenCount(layer.path, reconstruction.tokens, len(weight)))
        error = math.nan if reconstruction.error is None else reconstruction.error
        name = printable(layer.path)
        _log.info("%s, slice %d: error %.3g in %.1f s", name, layer.number, error, seconds)

    def _pattern(self, layer: Layer) -> Pattern:
        """The rule's pattern for a layer's matrix, with the layer's share of a wider budget."""
        target = self._targets[layer.path]
        view = self._views[layer.path]
        if target.rule.spread == "uniform":
            return for_matrix(target.pattern, view)
        pattern = cast(RankedPattern, target.pattern)
        matrix = take(self._magnitude_masks[layer.path], layer.number, view)
        mask = view.one_slice.unfold(matrix)
        kept_units = np.asarray(pattern.ranking(mask, view.one_slice.layout, mask).prior)
        sparsity = 1 - np.count_nonzero(kept_units) / kept_units.size
        return for_matrix(dataclasses.replace(pattern, sparsity=sparsity), view)
