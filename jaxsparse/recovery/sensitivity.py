"""`sensitivity`: what pruning each weight alone does to a model's output."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsparse.calibration.batches import Batch, read_batches, trace_batches
from jaxsparse.calibration.padding import pools_tokens
from jaxsparse.core.messages import printable
from jaxsparse.core.nnx_state import for_inference
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.core.selectors import Selector, exact
from jaxsparse.core.tables import table_lines
from jaxsparse.graph.trace_registry import trace_registry
from jaxsparse.ir.trace import Skeleton, is_array
from jaxsparse.masks.make import prune
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.plot import new_figure
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.oneshot.one_shot import one_shot
from jaxsparse.oneshot.solvers.contract import Solver
from jaxsparse.patterns import Pattern, Unstructured
from jaxsparse.recovery.losses import Loss, check_loss, output_loss

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Mapping[str, np.ndarray]):
    """The loss with each weight pruned alone. `table[path]` is a row, and it prints as a table.

    Attributes:
        paths: The weights.
        patterns: The patterns.
        losses: A row for each path and a column for each pattern. NaN where one does not apply.
    """

    paths: tuple[str, ...]
    patterns: tuple[Pattern, ...]
    losses: np.ndarray

    def __getitem__(self, path: str) -> np.ndarray:
        return dict(zip(self.paths, self.losses, strict=True))[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        labels = [_label(pattern) for pattern in self.patterns]
        rows = []
        for path, losses in zip(self.paths, self.losses, strict=True):
            cells = ["-" if np.isnan(loss) else f"{loss:.3g}" for loss in losses]
            rows.append([path, *cells])
        return "\n".join(table_lines(["path", *labels], rows, right=labels))

    def plot(self, file: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the losses on a log scale, and saves to `file`. It needs `jaxsparse[plot]`.

        >>> params, batches = {"w": jnp.array([[1.0], [2.0]])}, [jnp.ones((1, 2))]
        >>> figure = js.sensitivity(lambda p, x: x @ p["w"], params, batches, [0.5]).plot()
        """
        figure = new_figure()
        figure.set_size_inches(9, 1.4 + 0.2 * len(self.paths))
        axes = figure.subplots()
        rows = np.arange(len(self.paths))
        for pattern, losses in zip(self.patterns, self.losses.T, strict=True):
            axes.plot(losses, rows, "o", label=_label(pattern))
        if (self.losses > 0).any():
            axes.set_xscale("log", nonpositive="mask")
        names = map(printable, self.paths)
        axes.set_yticks(rows, names, fontsize=8, parse_math=False, usetex=False)
        axes.set(xlabel="loss with this weight alone pruned", ylim=(len(rows) - 0.5, -0.5))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside upper right", ncols=4, frameon=False)
        if file is not None:
            figure.savefig(file)
        return figure


def sensitivity(
    fn: Callable[[Any, Any], Any],
    params: PyTree,
    batches: Iterable[Any],
    patterns: Sequence[Pattern | float],
    *,
    where: "Selector | None" = None,
    loss: Loss = "mse",
    solver: Solver | None = None,
    valid: Callable[[Any], Any] | None = None,
    registry: Registry | None = None,
    progress: bool = True,
) -> Sensitivity:
    """Prunes each weight alone to each pattern, and measures how far the output moves.

    It takes a forward pass for each weight, pattern and batch, and holds the dense model's
    outputs, so give it a few batches.

    Args:
        fn: `fn(params, batch)` runs the model, for inference.
        params: Any tree of arrays. It is left as it is. An NNX model runs in inference mode.
        batches: Data, as any iterable. The losses of the batches are averaged.
        patterns: Those to try. A number is an unstructured sparsity.
        where: The weights to try. By default, all that a pattern would prune.
        loss: Against the dense model's output, as for `distill`.
        solver: Prunes with `one_shot` and this solver, on the same batches, and not by magnitude.
        valid: `valid(batch)` marks the real tokens, as for `one_shot`.
        registry: Exclusions and layouts. Other layouts are read from `fn`.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    >>> params = {"w": jnp.array([[1.0], [2.0], [3.0], [4.0]])}
    >>> js.sensitivity(lambda p, x: x @ p["w"], params, [jnp.ones((1, 4))], [0.25, js.NM(2, 4)])
    path   25%  NM(n=2, m=4)
    w     0.01          0.09
    """
    check_loss(loss)
    given = patterns if isinstance(patterns, Iterable) else [patterns]
    tried = tuple(each if isinstance(each, Pattern) else Unstructured(each) for each in given)
    if not tried:
        raise ValueError("patterns is empty. Give some, such as [0.5, 0.8, js.NM(2, 4)].")
    data = read_batches(batches, valid)
    params = for_inference(params)
    registry = trace_registry(fn, params, data[0].data, registry=registry)
    plans = [make_plan(params, Rule(pattern, where), registry) for pattern in tried]
    comparison = _Comparison(fn, params, data, loss)
    targets: set[str] = set()
    for plan in plans:
        targets.update(plan.targets)
    paths = tuple(path for path in flatten(params) if path in targets)

    def pruned(path: str, pattern: Pattern) -> Any:
        rule = Rule(pattern, exact(path))
        if solver is None:
            new, _ = prune(params, rule, registry=registry)
        else:
            again = [batch.data for batch in data]
            options: dict[str, Any] = {"valid": valid, "registry": registry, "progress": False}
            new = one_shot(fn, params, again, rule, solver=solver, **options).params
        return flatten(new)[path]

    losses = np.full((len(paths), len(tried)), np.nan)
    with progress_bar("Measuring", losses.size, not progress) as advance:
        for row, path in enumerate(paths):
            for column, pattern in enumerate(tried):
                if path in plans[column].targets:
                    losses[row, column] = comparison.loss_with(path, pruned(path, pattern))
                advance(note=path)
    return Sensitivity(paths, tried, losses)


class _Comparison:
    """The dense model's outputs on some batches, to compare those of a changed model with."""

    def __init__(
        self, fn: Callable[[Any, Any], Any], params: PyTree, batches: list[Batch], loss: Loss
    ) -> None:
        @jax.jit(static_argnums=2)
        def run(leaves: Mapping[str, Any], arrays: list[Any], skeleton: Skeleton) -> Any:
            return fn(replace_leaves(params, leaves), skeleton.fill(arrays))

        @jax.jit(static_argnums=(4, 5))
        def compare(
            output: Any, target: Any, masks: Any, arrays: Any, skeleton: Skeleton, pooled: bool
        ) -> Any:
            return output_loss(loss, output, target, skeleton.fill(arrays), masks, pooled)

        self._pooled: set[int] = set()
        for group in trace_batches(fn, params, [batch for batch in batches if batch.valid]):
            if pools_tokens(group.model, group.batches[0]):
                self._pooled.update(batch.number for batch in group.batches)
        self._run = run
        self._compare = compare
        self._batches = batches
        self._dense = jax.device_put({p: x for p, x in flatten(params).items() if is_array(x)})
        self._targets = [run(self._dense, *Skeleton.split(batch.data)) for batch in batches]
        for batch, target in zip(batches, self._targets, strict=True):
            if not np.isfinite(self._loss(target, batch)):
                raise ValueError(
                    f"The loss is NaN or infinity on batch {batch.number}, before anything is "
                    "pruned. Check that batch and the params. If the padding is at fault, mark it "
                    "with valid=."
                )

    def loss_with(self, path: str, weight: Any) -> float:
        """The mean loss with one weight replaced. NaN counts as infinity."""
        leaves = self._dense | {path: jax.device_put(weight)}
        losses = []
        for batch in self._batches:
            output = self._run(leaves, *Skeleton.split(batch.data))
            losses.append(self._loss(output, batch))
        return float(np.nan_to_num(np.mean(losses), nan=np.inf, posinf=np.inf))

    def _loss(self, output: Any, batch: Batch) -> float:
        target = self._targets[batch.number]
        masks = batch.distinct_masks()
        pooled = batch.number in self._pooled
        return float(self._compare(output, target, masks, *Skeleton.split(batch.data), pooled))


def _label(pattern: Pattern) -> str:
    if isinstance(pattern, Unstructured) and not pattern.per_output:
        return f"{100 * pattern.sparsity:g}%"
    return repr(pattern)
