"""One `fold_batch_norm` as JSON, for a file of `save_shrunk`. docs/formats.md specifies it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsparse.core.messages import listing
from jaxsparse.core.paths import PyTree, replace_leaves
from jaxsparse.storage.errors import corrupted
from jaxsparse.structured.fold.finder import FoldFinder, analyse_to_fold
from jaxsparse.structured.fold.folded import Folded
from jaxsparse.structured.fold.weights import constant_biases


def describe_fold(folded_fn: Folded) -> dict[str, Any]:
    """Which kernels were scaled, and which leaves hold their new biases."""
    return {"folds": dict(folded_fn.biases)}


def restore_fold(
    path: Path, record: Mapping[str, Any], fn: Callable[..., Any], like: PyTree, args: Sequence[Any]
) -> tuple[Folded, PyTree]:
    """`fn` with the recorded folds, and a template of the folded params.

    Args:
        path: The file, for errors.
        record: What `describe_fold` gave.
        fn: The function before it was folded.
        like: Its params, or their shapes.
        args: Example arguments.
    """
    saved = record["folds"]
    if not isinstance(saved, dict) or not all(isinstance(b, str | None) for b in saved.values()):
        raise corrupted(path, "its folds are not an object of paths")
    finder = FoldFinder(analyse_to_fold(fn, like, *args), only=saved)
    faults = []
    for kernel, bias in saved.items():
        if kernel not in finder.folds:
            faults.append(f"{kernel} has no batch norm to fold")
        elif finder.folds[kernel].bias != bias:
            faults.append(f"{kernel} has its bias in {finder.folds[kernel].bias}, not in {bias}")
    if faults:
        raise ValueError(
            f"{path} does not fit fn, which has to be the model that was folded, in inference "
            "mode. Give the full model's `like` and its own code, from before the first round of "
            f"shrinking or folding.{listing(faults)}"
        )
    folded_fn = Folded(fn, like, finder, constant_biases(finder))
    return folded_fn, replace_leaves(like, dict.fromkeys(finder.freed))
