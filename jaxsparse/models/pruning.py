"""The recipe of `jaxsparse prune --calibrate`: from a dense model to a measured, pruned one."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from jaxsparse.calibration.mistakes import FEW_TOKENS
from jaxsparse.core.checks import check_fraction, check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import Selector
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule, Spec
from jaxsparse.models.calibration_examples import CalibrationExamples
from jaxsparse.models.checkpoints import as_stored
from jaxsparse.models.comparison import compare
from jaxsparse.models.depth import check_layers, remove_blocks
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.encoder_workload import EncoderWorkload
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.model import check_params
from jaxsparse.models.result import PrunedModel
from jaxsparse.models.width import WidthPruning, as_list
from jaxsparse.models.workload import LanguageWorkload, Workload, placed
from jaxsparse.oneshot import ADMM, Solver, one_shot
from jaxsparse.recovery.distill import distill as distill_model


def prune(
    model: LanguageModel | Encoder,
    params: PyTree,
    data: Any = None,
    *,
    pattern: Spec | None = None,
    flops: float | None = None,
    layers: int | None = None,
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    solver: Solver | None = None,
    uniform: bool = False,
    multiple_of: int | None = None,
    distill: int | None = None,
    offload: bool = False,
    donate: bool = False,
    progress: bool = True,
) -> PrunedModel:
    """Prunes a model as `jaxsparse prune --calibrate` does, and measures what that cost.

    Give `pattern` to set weights to zero with `one_shot`, or `flops` to remove heads and MLP units
    with `prune_channels`. `layers` removes whole blocks, alone or before either. The remaining
    weights are refitted, and earlier zeros stay.

    Args:
        model: From `load`.
        params: Its params.
        data: What to calibrate on. For a language model, by default text that it writes. A file
            supplies half of the text, and `TextOptions` says more. Token ids, as `(count, length)`,
            are used alone, and no perplexity is then measured. An encoder needs a file, a list of
            texts or `ExampleOptions`.
        pattern: Such as `js.NM(2, 4)`, for the weights of the blocks. Rules are taken as they are.
        flops: The share of the FLOPs that remains in the end, at the data's lengths. A language
            model's output layer is not counted.
        layers: How many blocks remain.
        where: Prunes only these weights, which for a pattern may be the embedding or the head.
        exclude: Leaves these as they are.
        solver: For a pattern. By default, `js.ADMM()`.
        uniform: With `flops`, whether to remove only what `config.json` can describe, so that
            other programs load the result.
        multiple_of: With `flops`, what the remaining widths are multiples of. By default 32, which
            quantizers need, or 1 for a model whose own widths rule that out.
        distill: How many steps to train toward the dense model afterwards. A step takes one
            window, or about 512 tokens of examples.
        offload: For a pattern, whether the weights stay on the host. Load them with `host=True`.
        donate: With `offload`, whether `params` may be overwritten, which saves a copy of them.
        progress: Whether to show progress bars, in a terminal or a notebook.

    Returns:
        A result that unpacks as `model, params`, ready for `save`, and prints as a table of size,
        FLOPs and quality. These are measured on the weights as they will be stored.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> text = js.models.TextOptions(windows=4, length=16, eval_windows=1)
        >>> result = js.models.prune(model, params, text, pattern=js.NM(2, 4), solver=js.Wanda())
        >>> print(result)
        Calibrated on 4 windows of the dense model's text, each of 16 tokens.
        ...
        >>> js.models.save(result.model, result.params, "sparse")
    """
    _check_options(pattern, flops, layers, solver, uniform, multiple_of, distill, offload, donate)
    check_params(model, params)
    # Mistakes are found first, since the model may take minutes to write its text.
    if layers is not None:
        check_layers(model, layers)
        _check_no_selection(pattern, where, exclude)
    workload = _workload(model, data, offload, progress)
    if pattern is not None:
        spec = _as_spec(model, pattern, where, exclude)
        make_plan(params, spec, warn=False)
    if flops is not None:
        width = WidthPruning(model, workload, flops, layers, where, exclude, uniform, multiple_of)

    dense = placed(params, offload)
    text = workload.gather(dense)
    # `flops` is a share of the shapes, whatever they hold.
    zeros = {} if pattern is None else earlier_masks(dense, {}, Registry())
    stages = {"dense": workload.measure(model, dense, zeros)}
    models = {"dense": (model, dense)}

    pruned = model
    params = dense
    removed: list[int] = []
    if layers is not None:
        pruned, params, removed = remove_blocks(
            model, dense, workload.batches(), layers, progress=progress
        )
    if flops is not None:
        with _expecting_few_tokens(model):
            pruned, params = width.run(pruned, params, progress)
    masks: dict[str, Any] = {}
    if pattern is not None:
        if removed:
            zeros = earlier_masks(params, {}, Registry())
        with _expecting_few_tokens(model):
            sparse = one_shot(
                workload.outputs(pruned),
                params,
                workload.batches(),
                spec,
                solver=solver or ADMM(),
                valid=workload.valid,
                offload=offload,
                donate=donate,
                progress=progress,
            )
        params = sparse.params
        masks = sparse.masks
    stages["pruned"] = workload.measure(pruned, params, zeros | masks)
    models["pruned"] = pruned, params

    if distill is not None:
        # Streams are paired by the names of their layers, which removing blocks changes.
        options: dict[str, Any] = {"activations": 0.0} if removed else {}
        params = distill_model(
            workload.outputs(pruned),
            params,
            workload.training_batches(distill),
            teacher=(workload.outputs(model), dense),
            masks=masks,
            steps=distill,
            loss=workload.loss,
            valid=workload.valid,
            progress=progress,
            **options,
        ).params
        stages["distilled"] = workload.measure(pruned, params, zeros | masks)
        models["distilled"] = pruned, params

    comparison = None
    if isinstance(text, CalibrationExamples):
        stored = {name: (each, as_stored(each, own)) for name, (each, own) in models.items()}
        comparison = compare(stored, text.held_out, progress=progress)
    params = as_stored(pruned, params)
    return PrunedModel(pruned, params, masks, text, stages, tuple(removed), comparison)


def _workload(model: LanguageModel | Encoder, data: Any, offload: bool, progress: bool) -> Workload:
    if isinstance(model, LanguageModel):
        return LanguageWorkload(model, data, offload=offload, progress=progress)
    if offload:
        raise InputError("offload is for language models. An encoder is pruned on the device.")
    return EncoderWorkload(model, data)


@contextlib.contextmanager
def _expecting_few_tokens(model: LanguageModel | Encoder) -> Iterator[None]:
    """A classifier's last block sees one token of each example, whatever the user gives.

    Too little data for the other layers was refused, and the held-out examples show any overfit.
    """
    with warnings.catch_warnings():
        if isinstance(model, Encoder):
            warnings.filterwarnings("ignore", FEW_TOKENS)
        yield


def _check_options(
    pattern: Any,
    flops: Any,
    layers: Any,
    solver: Any,
    uniform: bool,
    multiple_of: Any,
    distill: Any,
    offload: bool,
    donate: bool,
) -> None:
    if pattern is None and flops is None and layers is None:
        raise InputError("Give one of pattern=, such as js.NM(2, 4), flops= and layers=.")
    if pattern is not None and flops is not None:
        raise InputError(
            "Give one of pattern=, such as js.NM(2, 4), and flops=, such as 0.5. To have both, "
            "prune twice, with flops= first."
        )
    if flops is None and (uniform or multiple_of is not None):
        raise InputError("uniform= and multiple_of= go with flops=, which changes the widths.")
    if pattern is None and solver is not None:
        raise InputError("solver= goes with pattern=, which sets single weights to zero.")
    if offload and any(option is not None for option in (flops, layers, distill)):
        raise InputError(
            "flops=, layers= and distill= need the model on the device. Leave out offload=."
        )
    if donate and not offload:
        raise InputError("donate=True overwrites weights on the host, so it needs offload=True.")
    if flops is not None:
        check_fraction("flops", flops)
    if multiple_of is not None:
        check_integer("multiple_of", multiple_of)
    if distill is not None:
        check_integer("distill", distill)


def _check_no_selection(pattern: Any, where: Any, exclude: Any) -> None:
    if where is not None or exclude is not None or _holds_rules(pattern):
        raise InputError(
            "Removing blocks renumbers the others, so weights cannot be selected by name in the "
            "same run. Prune twice, with the blocks first."
        )


def _holds_rules(pattern: Any) -> bool:
    return isinstance(pattern, Rule | list | tuple)


def _as_spec(model: LanguageModel | Encoder, pattern: Any, where: Any, exclude: Any) -> Spec:
    if _holds_rules(pattern):
        if where is not None or exclude is not None:
            raise InputError("pattern= holds rules, so give where= and exclude= to those.")
        return pattern
    excluded = as_list(exclude)
    if where is None:
        excluded += model.head
    return Rule(pattern, where, excluded)
