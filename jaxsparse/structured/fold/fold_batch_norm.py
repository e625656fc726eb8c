"""Folding inference batch norm into the kernel before it."""

from collections.abc import Callable
from typing import Any

from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.structured.fold.finder import FoldFinder, analyse_to_fold
from jaxsparse.structured.fold.folded import Folded
from jaxsparse.structured.fold.weights import fold_weights
from jaxsparse.structured.obstacles import require_concrete, warn
from jaxsparse.structured.remaining_masks import placed, remaining_masks


def fold_batch_norm(fn: Callable[..., Any], params: PyTree, *args: Any) -> tuple[Folded, PyTree]:
    """Folds each inference batch norm into the convolution or dense layer before it.

        kernel' = kernel · g,   bias' = (bias − mean) · g + offset,   g = scale / √(var + epsilon)

    It is recognized in the program, as a run of scales and shifts with one number for each channel,
    so any library's batch norm will do, in a loop or a branch too. Zeros stay +0.0 and paths stay
    as they are, so masks and patterns still hold.

    A batch norm stays, with the reason in `folded_fn.obstacles`, in these cases:

    - It does not directly follow a matmul or a convolution, or something else reads that layer's
      result or kernel.
    - The kernel is closed over, or its dtype is too narrow for the scaled values.
    - The model updates the kernel or the norm's scale in each call.
    - It is inside a custom derivative, or one kernel meets another norm in each step of a `scan`.

    Args:
        fn: The model in inference mode, as `fn(params, *args)`. It may be shrunk already.
        params: All its variables, batch statistics too.
        *args: Example arguments. Only their shapes and dtypes matter.

    Returns:
        `folded_fn`, a `Folded`, and `folded_params`: a tree like `params` in which the norm's
        offset holds the new bias, and the leaves that were folded away are None.

    Warns:
        RewriteWarning: A batch norm has to stay, or there is none to fold.

    Example:
        >>> fn = lambda p, x: (x @ p["kernel"] - p["mean"]) / jnp.sqrt(p["var"]) + p["bias"]
        >>> one = jnp.ones(1)
        >>> params = {"kernel": jnp.array([[6.0]]), "mean": one, "var": 4 * one, "bias": one}
        >>> folded_fn, folded = js.fold_batch_norm(fn, params, jnp.ones((5, 1)))
        >>> jax.tree.map(lambda leaf: leaf.item(), folded)
        {'bias': 0.5, 'kernel': 3.0, 'mean': None, 'var': None}
    """
    model = analyse_to_fold(fn, params, *args)
    leaves = {path: leaf for path, leaf in flatten(params).items() if path in model.params}
    require_concrete(leaves, "params", "fold_batch_norm")
    # Leaving one layer out can change which leaves the others may use, so the search starts again.
    skipped: dict[str, str] = {}
    while True:
        finder = FoldFinder(model, skipped=skipped)
        weights = fold_weights(finder, leaves)
        if not weights.out_of_range:
            break
        skipped = skipped | weights.out_of_range

    folded_fn = Folded(fn, params, finder, weights.constant_biases)
    if folded_fn.obstacles:
        warn("fold_batch_norm left some normalizations as they are.", folded_fn.obstacles)
    elif not finder.folds:
        warn("fold_batch_norm found nothing to fold. Is the model in inference mode?")

    masks = remaining_masks(folded_fn._earlier, params)
    for path in (*finder.freed, *folded_fn.biases.values()):
        if path is not None:
            masks.pop(path, None)
    folded_fn.masks = placed(masks, leaves)
    return folded_fn, replace_leaves(params, weights.leaves)
