"""`one_shot`: from a function, its params and some batches to a pruned model."""

import dataclasses
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import rich.console
import rich.progress

from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import is_traced, place_like
from jaxsparse.graph.layouts import trace_registry
from jaxsparse.ir.tracing import is_array
from jaxsparse.masks import scores
from jaxsparse.masks.apply import Masks, require_values, validate_masks
from jaxsparse.masks.make import Scorer, execute
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, Target, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.oneshot.calibration import Calibration, Options, read_batches
from jaxsparse.oneshot.fitting import Damage, fit
from jaxsparse.oneshot.modes import training_signs
from jaxsparse.oneshot.report import LayerReport, OneShotResult
from jaxsparse.oneshot.solvers.admm import ADMM
from jaxsparse.oneshot.solvers.base import Solver, all_finite
from jaxsparse.oneshot.solvers.matrix_view import MatrixView, for_matrix
from jaxsparse.oneshot.stacks import Workpiece, take
from jaxsparse.oneshot.wiring import Layer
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
    progress: bool = True,
) -> OneShotResult:
    """Prunes a trained model so that its layers' outputs on some data change as little as they can.

    Each weight's inputs are found in the jaxpr of `fn`, so the model needs no change. Layers are
    pruned in the order of execution, each on the outputs of the pruned ones before it, in a few
    forward passes whatever the depth. A weight that cannot be calibrated is pruned by magnitude,
    with the reason in its report and in a logged warning.

    Args:
        fn: `fn(params, batch)` runs the model, for inference. It may return anything.
        params: Any tree of arrays. It is left as it is.
        batches: Calibration data, as any iterable. It is read once. Batches may differ in shape,
            but each shape is compiled anew.
        spec: A pattern, a `Rule`, or a list of rules.
        solver: `ADMM()`, `SparseGPT()`, `Wanda()`, or a `Solver` of your own.
        valid: `valid(batch)` gives a bool array over the batch's leading axes that is True at real
            tokens. Padding is then left out of the statistics.
        prior: Earlier masks. What they prune stays pruned, and counts toward the sparsity.
        registry: Exclusions, pruning functions and layouts. Other layouts are read from `fn`.
        offload: Whether activations wait in host memory, with one batch at a time on the device.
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
    data = read_batches(batches, valid)
    plan = make_plan(params, spec, trace_registry(fn, params, data[0].data, registry=registry))
    leaves = flatten(params)
    _check_targets(plan, leaves)

    dense = {path: jnp.asarray(leaf) if is_array(leaf) else leaf for path, leaf in leaves.items()}
    prior = {p: place_like(jnp.asarray(unpack(m)), dense[p]) for p, m in (prior or {}).items()}
    views = {
        path: MatrixView(target.shape, target.layout.resolve(len(target.shape)))
        for path, target in plan.targets.items()
        if target.prune_fn is None
    }
    correct_drift = getattr(solver, "correct_drift", False)
    sketch = getattr(solver, "diagonal_only", False)
    calibration = Calibration(fn, params, data, views, Options(correct_drift, sketch, offload))
    if signs := training_signs(calibration.program, params):
        warnings.warn(
            f"fn seems to run the model in training mode: {', and '.join(signs)}. The weights "
            "would be fitted to other activations than those of inference. Call model.eval() "
            "first, or pass deterministic=True and use_running_average=True in fn.",
            PruningWarning,
            stacklevel=2,
        )
    job = _Job(plan, dense, prior, views, calibration, solver)
    reports = job.run(progress)

    masks = {path: job.model.masks[path] for path in leaves if path in job.model.masks}
    new = {path: _like(job.model.weights[path], leaves[path]) for path in masks}
    return OneShotResult(replace_leaves(params, new), masks, reports)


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


def _like(array: jax.Array, leaf: Any) -> Any:
    return np.array(array, leaf.dtype) if isinstance(leaf, np.ndarray) else array


class _Outcome(NamedTuple):
    """How pruning went for one slice of a weight."""

    damage: Damage
    seconds: float
    fallback: str | None


class _Job:
    def __init__(
        self,
        plan: Plan,
        dense: Mapping[str, Any],
        prior: Masks,
        views: Mapping[str, MatrixView],
        calibration: Calibration,
        solver: Solver,
    ) -> None:
        self.model = Workpiece(dense, prior, views)
        self._plan, self._dense, self._prior, self._views = plan, dense, prior, views
        self._calibration, self._solver = calibration, solver
        self._budgets: Masks = {}
        self._outcomes: dict[str, dict[int, _Outcome]] = {}

    def run(self, progress: bool) -> dict[str, LayerReport]:
        done = self._prune_without_data()
        stages = [
            [each for each in stage if each.path not in done]
            for stage in self._calibration.stages()
        ]
        with _progress_bar(progress) as bar:
            task = bar.add_task("", total=sum(map(len, stages)))
            for stage in filter(None, stages):
                bar.update(task, description=stage[0].path)
                self._prune_stage(stage)
                bar.advance(task, len(stage))
        reports = {path: _report(outcomes) for path, outcomes in self._outcomes.items()}
        for path, report in reports.items():
            if report.fallback and self._plan.targets[path].prune_fn is None:
                _log.warning("%s: %s", path, report.fallback)
        return reports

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
            self._outcomes[path] = {0: _Outcome(Damage(), seconds, reason)}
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
            fallback = result.fallback
            if fallback is None and self._calibration.counts_padding(layer):
                fallback = "padding may be counted: its tokens cannot be matched to those of valid"
            seconds = shared + time.perf_counter() - start
            outcome = _Outcome(result.damage, seconds, fallback)
            self._outcomes.setdefault(layer.path, {})[layer.number] = outcome
            error = math.nan if result.damage.error is None else result.damage.error
            _log.info("%s, slice %d: error %.3g in %.1f s", *layer, error, seconds)

    def _pattern(self, target: Target, index: int) -> Pattern:
        view = self._views[target.path]
        if target.rule.spread == "uniform":
            return for_matrix(target.pattern, view)
        pattern, one = cast(RankedPattern, target.pattern), view.one_slice
        mask = one.unfold(take(self._budgets[target.path], index, view))
        kept = np.asarray(pattern.ranking(mask, one.layout, mask).prior)
        sparsity = 1 - np.count_nonzero(kept) / kept.size
        return for_matrix(dataclasses.replace(pattern, sparsity=sparsity), view)


def _report(by_index: Mapping[int, _Outcome]) -> LayerReport:
    outcomes = [by_index[index] for index in sorted(by_index)]
    slices: dict[str, list[int]] = {}
    for index, outcome in enumerate(outcomes):
        if outcome.fallback:
            slices.setdefault(outcome.fallback, []).append(index)
    fallback = "; ".join(
        why if len(indices) == len(outcomes) else f"{why} (slices {indices})"
        for why, indices in slices.items()
    )
    damages = [outcome.damage for outcome in outcomes]
    whole, seconds = Damage.summed(damages), sum(outcome.seconds for outcome in outcomes)
    errors = tuple(damage.error for damage in damages)
    return LayerReport(whole.error, seconds, fallback or None, whole.tokens, errors)


def _progress_bar(wanted: bool) -> rich.progress.Progress:
    console = rich.console.Console(stderr=True)
    return rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not wanted or not (console.is_terminal or console.is_jupyter),
    )
