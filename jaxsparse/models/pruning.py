"""The recipe of `jaxsparse prune --calibrate`: from a dense model to a measured, pruned one."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from jaxsparse.calibration.mistakes import FEW_TOKENS
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import part
from jaxsparse.core.selectors import Selector
from jaxsparse.core.version import __version__
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.models.calibration_examples import CalibrationExamples
from jaxsparse.models.checkpoints import as_stored
from jaxsparse.models.comparison import compare
from jaxsparse.models.depth import check_layers, remove_blocks
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.encoder_workload import EncoderWorkload
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.model import check_params
from jaxsparse.models.recipe import Recipe
from jaxsparse.models.result import PrunedModel
from jaxsparse.models.width import WidthPruning
from jaxsparse.models.workload import LanguageWorkload, Workload, placed
from jaxsparse.oneshot import Solver, one_shot
from jaxsparse.recovery.distill import DistillResult, DistillWarning
from jaxsparse.recovery.distill import distill as distill_model
from jaxsparse.storage.errors import PathLike
from jaxsparse.storage.saved_steps import check_same, saving_steps

_NOT_DISTILLED = (
    "Distillation did not lower the loss, so the weights stay as pruning left them. Give more "
    "steps with --distill (in Python, distill=), or leave it out."
)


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
    resume: PathLike | None = None,
    progress: bool = True,
) -> PrunedModel:
    """Prunes a model as `jaxsparse prune --calibrate` does, and measures what that cost.

    Give `pattern` to set weights to zero with `one_shot`, or `flops` to remove heads and MLP units
    with `prune_channels`. `layers` removes whole blocks, alone or before either. The remaining
    weights are refitted, except after a language model's `layers`. Earlier zeros stay.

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
        solver: For a pattern. By default, `js.ADMM()`. A language model's default has a `damping`
            of 0.2, and unless it is offloaded, `one_shot`'s `loss="kl"`.
        uniform: With `flops`, whether to remove only what `config.json` can describe, so that
            other programs load the result.
        multiple_of: With `flops`, what the remaining widths are multiples of. By default 32, which
            quantizers need, or 1 for a model whose own widths rule that out.
        distill: How many steps to train toward the dense model afterwards. A step takes one
            window, or about 512 tokens of examples.
        offload: For a pattern, whether the weights stay on the host. Load them with `host=True`.
        donate: With `offload`, whether `params` may be overwritten, which saves a copy of them.
        resume: A folder to save progress in. If an equal call was interrupted, this one goes on
            from there and gives the same result. Remove the folder once that is saved.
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
    recipe = Recipe(
        pattern=pattern,
        flops=flops,
        layers=layers,
        where=where,
        exclude=exclude,
        solver=solver,
        uniform=uniform,
        multiple_of=multiple_of,
        distill=distill,
        offload=offload,
        donate=donate,
    )
    with saving_steps(resume):
        return _Run(model, params, data, recipe, progress).result()


class _Run:
    """One call of `prune`. Making it finds the mistakes, before minutes of work."""

    def __init__(
        self,
        model: LanguageModel | Encoder,
        params: PyTree,
        data: Any,
        recipe: Recipe,
        progress: bool,
    ) -> None:
        check_params(model, params)
        if recipe.layers is not None:
            check_layers(model, recipe.layers)
        self._model = model
        self._recipe = recipe
        self._progress = progress
        self._parts = _parts(model, recipe)
        self._workload = _workload(model, data, recipe, progress)
        self._width = None
        if recipe.flops is not None:
            self._width = WidthPruning(
                model,
                self._workload,
                recipe.flops,
                recipe.layers,
                recipe.where,
                recipe.exclude,
                recipe.uniform,
                recipe.multiple_of,
            )
        self._dense = placed(params, recipe.offload)

        check_same("version of jaxsparse or JAX", (__version__, jax.__version__))
        check_same("kind of device", jax.devices()[0].device_kind)
        check_same("model", (repr(model.config), dict(model.stored_dtypes), self._dense))
        check_same("options", recipe.identity(model, params))

    def result(self) -> PrunedModel:
        recipe = self._recipe
        workload = self._workload
        with self._part("dense"):
            text = workload.gather(self._dense)
            check_same("data", workload.batches())
            zeros = self._zeros(self._dense)
            stages = {"dense": workload.measure(self._model, self._dense, zeros)}
        models: dict[str, Any] = {"dense": (self._model, self._dense)}

        model, params, removed = self._shrink()
        if removed:
            zeros = self._zeros(params)
        masks: dict[str, Any] = {}
        if recipe.pattern is not None:
            params, masks = self._sparsify(model, params)
        with self._part("pruned"):
            stages["pruned"] = workload.measure(model, params, zeros | masks)
        models["pruned"] = model, params

        described = recipe.described(model, params, masks)
        if recipe.distill is not None:
            with self._part("distill"):
                distilled = self._distill(model, params, masks, recipe.distill)
            params = distilled.params
            notes = distilled.notes
            if distilled.kept_step == 0:
                del described["distill"]
                notes = (_NOT_DISTILLED,)
            elif distilled.kept_step < recipe.distill:
                described["distill_kept_step"] = distilled.kept_step
            for note in notes:
                warnings.warn(note, RuntimeWarning, stacklevel=3)
            with self._part("distilled"):
                stages["distilled"] = workload.measure(model, params, zeros | masks)
            models["distilled"] = model, params

        comparison = None
        if isinstance(text, CalibrationExamples):
            stored = {name: (each, as_stored(each, own)) for name, (each, own) in models.items()}
            with self._part("compare"):
                comparison = compare(stored, text.held_out, progress=self._progress)
        params = as_stored(model, params)
        return PrunedModel(model, params, masks, text, stages, removed, comparison, described)

    def _part(self, name: str) -> contextlib.AbstractContextManager[None]:
        return part(name, self._parts) if name in self._parts else contextlib.nullcontext()

    def _zeros(self, params: PyTree) -> dict[str, Any]:
        """The masks of earlier pruning. `flops` is a share of the shapes, whatever they hold."""
        return {} if self._recipe.pattern is None else earlier_masks(params, {}, Registry())

    def _shrink(self) -> tuple[Any, PyTree, tuple[int, ...]]:
        """The model without some blocks, heads and MLP units, and the indices of those blocks."""
        model: Any = self._model
        params = self._dense
        removed: tuple[int, ...] = ()
        if self._recipe.layers is not None:
            batches = self._workload.batches()
            with self._part("layers"):
                model, params, removed = remove_blocks(
                    model, params, batches, self._recipe.layers, progress=self._progress
                )
        if self._width is not None:
            with self._part("flops"), _expecting_few_tokens(model):
                model, params = self._width.run(model, params, self._progress)
        return model, params, removed

    def _sparsify(self, model: Any, params: PyTree) -> tuple[PyTree, dict[str, Any]]:
        with self._part("pattern"), _expecting_few_tokens(model):
            sparse = one_shot(
                self._workload.outputs(model),
                params,
                self._workload.batches(),
                self._recipe.spec(model),
                valid=self._workload.valid,
                offload=self._recipe.offload,
                donate=self._recipe.donate,
                progress=self._progress,
                **self._recipe.one_shot_options(model),
            )
        return sparse.params, sparse.masks

    def _distill(
        self, model: Any, params: PyTree, masks: dict[str, Any], steps: int
    ) -> DistillResult:
        batches = self._workload.training_batches(steps)
        check_same("data", batches)
        options = dict(self._workload.distill_options)
        if self._recipe.layers:  # Streams are paired by the names of their layers, which changed.
            options["activations"] = 0.0
        # Their advice is on options that `prune` lacks. The result's notes have the facts.
        with warnings.catch_warnings(action="ignore", category=DistillWarning):
            return distill_model(
                self._workload.outputs(model),
                params,
                batches,
                teacher=(self._workload.outputs(self._model), self._dense),
                masks=masks,
                steps=steps,
                valid=self._workload.valid,
                progress=self._progress,
                **options,
            )


def _parts(model: LanguageModel | Encoder, recipe: Recipe) -> list[str]:
    """The parts of a run that take time, in order. Three measure a language model's stages."""
    pruning = [name for name in ("layers", "flops", "pattern") if getattr(recipe, name) is not None]
    if isinstance(model, Encoder):
        distilling = ["distill"] if recipe.distill else []
        return [*pruning, *distilling, "compare"]
    distilling = ["distill", "distilled"] if recipe.distill else []
    return ["dense", *pruning, "pruned", *distilling]


def _workload(
    model: LanguageModel | Encoder, data: Any, recipe: Recipe, progress: bool
) -> Workload:
    if isinstance(model, LanguageModel):
        needs = recipe.text_needs()
        return LanguageWorkload(model, data, needs, offload=recipe.offload, progress=progress)
    if recipe.offload:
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
