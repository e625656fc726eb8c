"""How `prune` runs and measures an encoder."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.linalg

from jaxsparse.core.paths import PyTree
from jaxsparse.graph.cost import cost
from jaxsparse.models.batching import Batch, in_batches
from jaxsparse.models.calibration_examples import CalibrationExamples, choose_examples, encode
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.result import Measures
from jaxsparse.models.workload import Function

_CALIBRATION_LENGTHS = 2
_CALIBRATION_BATCH_TOKENS = 2048
_TRAINING_LENGTHS = 3
_TRAINING_BATCH_TOKENS = 512
_DISTILL_FOR_TASK: Mapping[str, Any] = {"rate": 4e-4, "activations": 0.0}
"""Pruning kept only what the task needs of the residual streams, and large steps undo its fit."""


def _real_tokens(batch: Batch) -> np.ndarray:
    return batch["attention_mask"]


class EncoderWorkload:
    """A `Workload` of examples. Its arguments are those of `prune`."""

    def __init__(self, model: Encoder, data: Any) -> None:
        self._model = model
        self._examples = choose_examples(model, data)
        encoded = encode(model, self._examples.calibration)
        self._batches = in_batches(
            model, encoded, lengths=_CALIBRATION_LENGTHS, tokens=_CALIBRATION_BATCH_TOKENS
        ).batches
        self.valid: Callable[[Any], Any] | None = _real_tokens
        self.distill_options = {} if model.task == "embedding" else _DISTILL_FOR_TASK

        # Attention's cost for a token grows with its text, so this is the mean over the tokens.
        lengths = np.array([len(each.ids) for each in encoded])
        length = round(np.average(lengths, weights=lengths))
        self.typical = {name: np.ones((1, length), np.int32) for name in model.input_names}

    def outputs(self, model: Encoder) -> Function:
        return model.outputs

    def budgeted(self, model: Encoder) -> Function:
        if model.loss != "kl":
            return model.outputs
        # A softmax sees only the differences between logits. The KL divergence would too, but it
        # gives almost no weight to the examples that the model is sure of, which are most.
        contrasts = scipy.linalg.helmert(len(model.labels)).T.astype(np.float32)
        return lambda params, batch: model.outputs(params, batch) @ contrasts

    def gather(self, params: PyTree) -> CalibrationExamples:
        return self._examples

    def batches(self) -> list[Batch]:
        return self._batches

    def training_batches(self, steps: int) -> list[Batch]:
        """As many examples as the steps can use, in batches of like lengths, in random order."""
        encoded = []
        tokens = 0
        for example in self._examples.training:
            inputs = encode(self._model, [example])
            encoded += inputs
            tokens += sum(len(each.ids) for each in inputs)
            if tokens >= steps * _TRAINING_BATCH_TOKENS:
                break
        batches = in_batches(
            self._model, encoded, lengths=_TRAINING_LENGTHS, tokens=_TRAINING_BATCH_TOKENS
        ).batches
        return [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]

    def measure(self, model: Encoder, params: PyTree, masks: Mapping[str, Any]) -> Measures:
        """The cost alone. The stages are scored together, so that they are timed in turn."""
        counts = cost(model.outputs, params, self.typical, masks=masks)
        flops = counts.flops / self.typical["input_ids"].size
        return Measures(counts.parameters, flops, flops, {})
