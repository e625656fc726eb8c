"""Encoders side by side: their bytes, their latency, and how well they agree and answer."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable
from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models import metrics
from jaxsparse.models.batching import in_batches
from jaxsparse.models.checks import not_finite
from jaxsparse.models.comparison_table import Comparison
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.examples import Example
from jaxsparse.models.latency import device_name, time_in_turn
from jaxsparse.models.model import Model, in_float32, resized_with_params

_BATCH_TOKENS = 1024
_TOKENS_PER_LENGTH = 4096
_MOST_LENGTHS = 4


def compare(
    models: Mapping[str, tuple[Encoder, PyTree]],
    examples: Sequence[Example | str],
    *,
    progress: bool = True,
) -> Comparison:
    """The table of `jaxsparse eval`, for encoders of one kind. The first is the reference.

    Args:
        models: Each model and its params, by name. They run in float32, each with its own
            tokenizer. Their bytes are those of the params in the checkpoint's dtypes.
        examples: Texts, or `Example`s. Their labels give accuracy, and their scores Spearman's
            correlation. If those cannot be read, a note says why.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Example:
        >>> model, dense = js.models.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        >>> sparse, _ = js.prune(dense, js.NM(2, 4))
        >>> models = {"dense": (model, dense), "2:4": (model, sparse)}
        >>> js.models.compare(models, ["a good film", "dull"]).models["dense"]["agreement"]
        1.0
    """  # noqa: E501
    if isinstance(examples, str) or len(examples) == 0 or not models:
        raise InputError("compare needs at least one model, and a list of at least one example.")
    check_kinds({name: model for name, (model, _) in models.items()})
    listed = [each if isinstance(each, Example) else Example(each) for each in examples]
    runs = {name: _Run(model, params, listed) for name, (model, params) in models.items()}

    compiled: dict[Any, Any] = {}
    total = sum(len(run.batches) for run in runs.values())
    with progress_bar("Evaluating", total, not progress) as advance:
        timed = time_in_turn({name: run.calls(compiled) for name, run in runs.items()}, advance)

    table = Comparison({}, [_timing_note(len(listed), list(runs.values()))])
    for name, run in runs.items():
        table.models[name] = {
            "bytes": _stored_bytes(run.model),
            "latency_ms": 1000 * timed[name].seconds / len(listed),
            "examples": len(listed),
            "truncated": run.truncated,
        }
    table.notes.extend(_truncation_notes(runs))
    _add_metrics(table, {name: run.predictions(timed[name].results) for name, run in runs.items()})
    return table


def check_kinds(models: Mapping[str, Model]) -> None:
    """Refuses models that are not all encoders of one kind."""
    kinds = {}
    for name, model in models.items():
        kinds[name] = metrics.kind(model) if isinstance(model, Encoder) else "a language model"
    first = next(iter(kinds))
    for name, kind in kinds.items():
        if kind != kinds[first]:
            message = f"{name} is {kind}, but {first} is {kinds[first]}. Evaluate each alone."
            raise InputError(printable(message))
    if not isinstance(models[first], Encoder):
        raise InputError("compare takes encoders. For language models, use `jaxsparse eval`.")


class _Run:
    """One model, and the examples as its batches."""

    def __init__(self, model: Encoder, params: PyTree, examples: list[Example]) -> None:
        self.model, params = resized_with_params(model, params)
        self._params = in_float32(params)
        self._examples = examples

        owners = list(range(len(examples)))
        if model.task == "embedding":  # Each text of a pair has its own embedding.
            self._encoded = [model.encode(example.text) for example in examples]
            for position, example in enumerate(examples):
                if example.pair is not None:
                    self._encoded.append(model.encode(example.pair))
                    owners.append(position)
        else:
            self._encoded = [model.encode(example.text, example.pair) for example in examples]
        cut = {owner for owner, each in zip(owners, self._encoded, strict=True) if each.truncated}
        self.truncated = len(cut)

        tokens = sum(len(each.ids) for each in self._encoded)
        # For little data, compiling one more length takes longer than the padding that it saves.
        lengths = min(math.ceil(tokens / _TOKENS_PER_LENGTH), _MOST_LENGTHS)
        self.batches = in_batches(model, self._encoded, lengths=lengths, tokens=_BATCH_TOKENS)

    def calls(self, compiled: dict[Any, Any]) -> list[Callable[[], jax.Array]]:
        """A call for each batch. Models of equal sizes share what is in `compiled`."""
        calls: list[Callable[[], jax.Array]] = []
        for batch in self.batches:
            key = (self.model, batch["input_ids"].shape)
            if key not in compiled:
                compiled[key] = jax.jit(self.model.outputs).lower(self._params, batch).compile()
            calls.append(functools.partial(compiled[key], self._params, batch))
        return calls

    def predictions(self, results: list[np.ndarray]) -> metrics.Predictions:
        """From the result of each call."""
        rows = self.batches.in_order(results)
        ids = [list(each.ids) for each in self._encoded]
        if self.model.task == "tokens":
            outputs = np.concatenate([row[: len(own)] for row, own in zip(rows, ids, strict=True)])
        else:
            outputs = np.stack(rows)
        if not np.isfinite(outputs).all():
            raise not_finite(self._params)
        return metrics.Predictions(self.model, self._examples, ids, outputs)


def _add_metrics(table: Comparison, predictions: dict[str, metrics.Predictions]) -> None:
    first = next(iter(predictions.values()))
    chosen = metrics.against_first(first.model, first.examples) if len(predictions) > 1 else {}
    try:
        with_answers = metrics.against_answers(first.model, first.examples)
        for measure, (metric, count) in with_answers.items():
            chosen[measure] = metric
            if count < len(first.examples):
                table.notes.append(f"Only {count:,} of the examples have a label or score to use.")
    except InputError as error:
        table.notes.append(f"The labels or scores were not used: {error}")

    for name, own in predictions.items():
        missing: dict[str, list[str]] = {}
        for measure, metric in chosen.items():
            try:
                table.models[name][measure] = metric(own, first)
            except InputError as error:
                table.models[name][measure] = None
                missing.setdefault(str(error), []).append(measure.replace("_", " "))
        for reason, measures in missing.items():
            table.notes.append(f"No {' or '.join(measures)} for {name}: {reason}")


def _stored_bytes(model: Encoder) -> int:
    total = 0
    for path, shape in model.param_shapes.items():
        total += math.prod(shape) * np.dtype(model.stored_dtypes.get(path, np.float32)).itemsize
    return total


def _timing_note(count: int, runs: list[_Run]) -> str:
    largest = 0
    for run in runs:
        largest = max(largest, *(batch["input_ids"].size for batch in run.batches))
    return (
        f"On {counted(count, 'example')}. Latency is for each, in JAX on {device_name()}, with "
        f"dense float32 weights and batches of up to {largest:,} tokens."
    )


def _truncation_notes(runs: dict[str, _Run]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, run in runs.items():
        if run.truncated:
            cut = f"{counted(run.truncated, 'example')} to {run.model.max_length:,} tokens"
            names.setdefault(cut, []).append(name)
    notes = []
    for cut, those in names.items():
        for_whom = "" if len(those) == len(runs) else f", for {' and '.join(those)}"
        notes.append(f"Truncated {cut}{for_whom}.")
    return notes
