"""What `prune` needs of a kind of model, and a language model's answer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from jaxsparse.core.paths import PyTree
from jaxsparse.graph.cost import cost
from jaxsparse.models.calibration import CalibrationText, TextNeeds, TextOptions, gather_text
from jaxsparse.models.checkpoints import as_stored
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.model import in_float32
from jaxsparse.models.result import Measures
from jaxsparse.storage.saved_steps import next_step

Function = Callable[[PyTree, Any], jax.Array]


class Workload(Protocol):
    """The data that a model is pruned for, and how the model is run and measured on it.

    Attributes:
        typical: A batch of the data's typical length, for which FLOPs are counted.
        valid: Marks the real tokens of a batch, if there is padding.
        distill_options: The keywords of `distill` that suit the model.
    """

    typical: Any
    valid: Callable[[Any], Any] | None
    distill_options: Mapping[str, Any]

    def outputs(self, model: Any) -> Function:
        """The whole model."""

    def budgeted(self, model: Any) -> Function:
        """The part of the model whose FLOPs `flops` is a share of."""

    def gather(self, params: PyTree) -> Any:
        """The data, for the dense model's params. The methods below need this call first."""

    def batches(self) -> Any:
        """The batches to calibrate on."""

    def training_batches(self, steps: int) -> Any:
        """The batches to distil on."""

    def measure(self, model: Any, params: PyTree, masks: Mapping[str, Any]) -> Measures:
        """What a model costs and scores, with its weights as they will be stored."""


class LanguageWorkload:
    """A `Workload` of windows of text. Its arguments are those of `gather_text`."""

    valid: Callable[[Any], Any] | None = None
    distill_options: Mapping[str, Any] = {"loss": "kl"}
    _text: CalibrationText

    def __init__(
        self, model: LanguageModel, data: Any, needs: TextNeeds, *, offload: bool, progress: bool
    ) -> None:
        self._needs = needs
        self._model = model
        self._data = data
        self._offload = offload
        self._progress = progress
        self.typical = np.zeros((1, _window_length(model, data)), np.int32)

    def outputs(self, model: LanguageModel) -> Function:
        return model.logits

    def budgeted(self, model: LanguageModel) -> Function:
        return model.hidden

    def gather(self, params: PyTree) -> CalibrationText:
        self._text = gather_text(
            self._model,
            params,
            self._data,
            self._needs,
            offload=self._offload,
            progress=self._progress,
        )
        return self._text

    def batches(self) -> np.ndarray:
        return self._text.batches()

    def training_batches(self, steps: int) -> np.ndarray:
        return self._text.batches()

    def measure(self, model: LanguageModel, params: PyTree, masks: Mapping[str, Any]) -> Measures:
        params = as_stored(model, params)
        blocks = cost(model.hidden, params, self.typical, masks=masks)
        whole = cost(model.logits, params, self.typical, masks=masks)
        params = placed(params, self._offload)
        perplexities = {}
        for source, windows in self._text.held_out.items():
            compute = functools.partial(
                perplexity,
                model.logits,
                params,
                windows,
                offload=self._offload,
                progress=self._progress,
            )
            perplexities[source] = next_step("perplexity").result(compute)
        tokens = self.typical.size
        return Measures(whole.parameters, blocks.flops / tokens, whole.flops / tokens, perplexities)


def placed(params: PyTree, offload: bool) -> PyTree:
    """The params on the host as they are, or on the device in float32."""
    if offload:
        return jax.tree.map(np.asarray, params)
    return in_float32(params)


def _window_length(model: LanguageModel, data: Any) -> int:
    if isinstance(data, TextOptions):
        return model.window_length(data.length)
    if np.ndim(data) == 2:
        return model.window_length(np.shape(data)[1])
    return model.window_length()
