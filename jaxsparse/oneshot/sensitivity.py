"""`sensitivity`: what pruning each weight alone does to a model's output."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsparse.core.messages import printable
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.core.selectors import Selector, exact
from jaxsparse.graph.trace_registry import trace_registry
from jaxsparse.ir.trace import Skeleton, is_array
from jaxsparse.masks.make import prune
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.plot import new_figure
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.oneshot.calibration.batches import read_batches
from jaxsparse.oneshot.losses import Loss, check_loss, distinct_masks, output_loss
from jaxsparse.oneshot.one_shot import one_shot
from jaxsparse.oneshot.solvers.base import Solver
from jaxsparse.patterns import Pattern, Unstructured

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
        rows = [["path", *map(_label, self.patterns)]]
        for path, losses in zip(self.paths, self.losses, strict=True):
            rows.append([printable(path), *("-" if np.isnan(x) else f"{x:.3g}" for x in losses)])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )

    def plot(self, file: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the losses on a log scale, and saves to `file`. It needs `jaxsparse[plot]`."""
        figure = new_figure()
        figure.set_size_inches(9, 1.4 + 0.2 * len(self.paths))
        axes, rows = figure.subplots(), np.arange(len(self.paths))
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
        params: Any tree of arrays. It is left as it is.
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
    registry = trace_registry(fn, params, data[0].data, registry=registry)
    plans = [make_plan(params, Rule(pattern, where), registry) for pattern in tried]
    dense = jax.device_put({path: x for path, x in flatten(params).items() if is_array(x)})
    paths = tuple(path for path in dense if any(path in plan.targets for plan in plans))

    @functools.partial(jax.jit, static_argnums=1)
    def run(leaves: Mapping[str, Any], skeleton: Skeleton, arrays: list[Any]) -> Any:
        return fn(replace_leaves(params, leaves), skeleton.fill(arrays))

    @functools.partial(jax.jit, static_argnums=2)
    def compare(output: Any, reference: Any, skeleton: Skeleton, arrays: Any, real: Any) -> Any:
        return output_loss(loss, output, reference, skeleton.fill(arrays), real)

    inputs = [Skeleton.split(batch.data)[::-1] for batch in data]
    references = [run(dense, *each) for each in inputs]

    def pruned(path: str, pattern: Pattern) -> Any:
        rule = Rule(pattern, exact(path))
        if solver is None:
            return flatten(prune(params, rule, registry=registry)[0])[path]
        options: dict[str, Any] = {"valid": valid, "registry": registry, "progress": False}
        result = one_shot(fn, params, [b.data for b in data], rule, solver=solver, **options)
        return flatten(result.params)[path]

    def measure(path: str, pattern: Pattern) -> float:
        leaves = dense | {path: jax.device_put(pruned(path, pattern))}
        cases = zip(inputs, references, data, strict=True)
        found = [
            float(compare(run(leaves, *x), y, *x, distinct_masks(batch))) for x, y, batch in cases
        ]
        return float(np.nan_to_num(np.mean(found), nan=np.inf, posinf=np.inf))

    losses = np.full((len(paths), len(tried)), np.nan)
    with progress_bar("Measuring", losses.size, not progress) as advance:
        for row, column in np.ndindex(losses.shape):
            if paths[row] in plans[column].targets:
                losses[row, column] = measure(paths[row], tried[column])
            advance(note=paths[row])
    return Sensitivity(paths, tried, losses)


def _label(pattern: Pattern) -> str:
    is_plain = isinstance(pattern, Unstructured) and not pattern.per_output
    return f"{100 * getattr(pattern, 'sparsity', 0):g}%" if is_plain else repr(pattern)
