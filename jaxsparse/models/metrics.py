"""How an encoder's outputs agree with another's, and with the right answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import some
from jaxsparse.models import labels
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.examples import Example
from jaxsparse.storage.huggingface import read_config

_NO_PAIR = "and there is no text_pair. Name the second text with --pair-column."


class Predictions(NamedTuple):
    """What a model made of the examples.

    Attributes:
        model: The model.
        examples: The examples.
        ids: The token ids of each input. An embedder has the texts as inputs, and then the pairs.
        outputs: A row for each input, or for each token of a token classifier.
    """

    model: Encoder
    examples: Sequence[Example]
    ids: list[list[int]]
    outputs: np.ndarray


Metric = Callable[[Predictions, Predictions], float]
"""From a model's predictions and the first model's. An `InputError` says why it has no value."""


def kind(model: Encoder) -> str:
    """What sort of model this is. Only models of one kind can be compared."""
    if model.task == "embedding":
        return "an embedder"
    if model.task == "tokens":
        return "a token classifier"
    if model.loss == "kl":
        return "a classifier"
    is_multi_label = _problem_type(model) == "multi_label_classification"
    return "a multi-label classifier" if is_multi_label else "a model that gives scores"


def against_first(model: Encoder, examples: Sequence[Example]) -> dict[str, Metric]:
    """The metrics that need no right answers, by name."""
    if model.task == "embedding":
        has_pairs = any(example.pair is not None for example in examples)
        return {"cosine": _cosine} | ({"rank_correlation": _rank_correlation} if has_pairs else {})
    if kind(model) == "a model that gives scores":
        return {"rank_correlation": _rank_correlation}
    return {"agreement": _agreement}


def against_answers(model: Encoder, examples: Sequence[Example]) -> dict[str, tuple[Metric, int]]:
    """The metric for the examples' labels or scores, if any, and how many examples it counts."""
    has_labels = any(example.label not in (None, "") for example in examples)
    if kind(model) == "a classifier":
        classes = labels.class_indices(examples, model.labels)

        def accuracy(own: Predictions, first: Predictions) -> float:
            found = _in_order_of(first, own)[list(classes)].argmax(axis=-1)
            return float(np.mean(found == list(classes.values())))

        return {"accuracy": (accuracy, len(classes))} if classes else {}

    if model.task != "embedding" and (model.task == "tokens" or len(model.labels) > 1):
        if has_labels or any(example.score not in (None, "") for example in examples):
            raise InputError("only models that give one class or one score are measured by them.")
        return {}

    scores = labels.scores(examples)
    if has_labels and not scores:
        raise InputError(f"{kind(model)} is measured against the field score, not label.")
    if model.task == "embedding":
        positions = _with_pair(examples)
        if scores and scores.keys().isdisjoint(positions):
            raise InputError(f"an embedder's score is for a pair, {_NO_PAIR}")
    else:
        if scores and not _with_pair(examples) and _problem_type(model) != "regression":
            raise InputError(
                f"a cross-encoder's score is for a pair, {_NO_PAIR} If this model scores single "
                'texts, set problem_type to "regression" in its config.json.'
            )
        positions = list(range(len(examples)))
    wanted = np.array([scores.get(position, np.nan) for position in positions])
    is_scored = ~np.isnan(wanted)

    def spearman(own: Predictions, _: Predictions) -> float:
        return _spearman(_scores(own)[is_scored, 0], wanted[is_scored])

    return {"spearman": (spearman, int(is_scored.sum()))} if scores else {}


def _problem_type(model: Encoder) -> str | None:
    return read_config(model.folder).get("problem_type")


def _agreement(own: Predictions, first: Predictions) -> float:
    if own.model.task == "tokens" and own.ids != first.ids:
        raise InputError("it splits the text into other tokens than the first model.")
    logits = _in_order_of(first, own)
    if kind(own.model) == "a multi-label classifier":
        return float(np.mean(np.all((logits > 0) == (first.outputs > 0), axis=-1)))
    return float(np.mean(logits.argmax(axis=-1) == first.outputs.argmax(axis=-1)))


def _cosine(own: Predictions, first: Predictions) -> float:
    if own.outputs.shape != first.outputs.shape:
        raise InputError(
            f"its embeddings have {own.outputs.shape[1]} features, and the first model's "
            f"{first.outputs.shape[1]}."
        )
    return float(np.mean(_cosines(own.outputs, first.outputs)))


def _rank_correlation(own: Predictions, first: Predictions) -> float:
    if max(len(own.model.labels), len(first.model.labels)) > 1:
        own = own._replace(outputs=_in_order_of(first, own))
    return float(np.mean(list(map(_spearman, _scores(own).T, _scores(first).T))))


def _in_order_of(first: Predictions, own: Predictions) -> np.ndarray:
    """A model's logits, in the first model's order of classes. Models for MNLI differ in that."""
    names = [name.lower() for name in own.model.labels]
    wanted = [name.lower() for name in first.model.labels]
    if names == wanted:
        return own.outputs
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        raise InputError(
            f"its labels are {some(own.model.labels)}, and the first model's "
            f"{some(first.model.labels)}. If they mean the same, edit id2label in its config.json."
        )
    return own.outputs[:, [names.index(name) for name in wanted]]


def _scores(predictions: Predictions) -> np.ndarray:
    """As `(examples, scores)`. An embedder scores the examples that have a pair, by cosine."""
    if predictions.model.task != "embedding":
        return predictions.outputs
    texts = predictions.outputs[_with_pair(predictions.examples)]
    pairs = predictions.outputs[len(predictions.examples) :]
    return _cosines(texts, pairs)[:, None]


def _with_pair(examples: Sequence[Example]) -> list[int]:
    return [position for position, example in enumerate(examples) if example.pair is not None]


def _cosines(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64)
    others = others.astype(np.float64)
    norms = np.linalg.norm(rows, axis=-1) * np.linalg.norm(others, axis=-1)
    if not norms.all():
        raise InputError("an embedding is all zeros, so it has no cosine.")
    return np.sum(rows * others, axis=-1) / norms


def _spearman(values: np.ndarray, others: np.ndarray) -> float:
    import scipy.stats  # It is slow to import, and few commands need it.

    if np.ptp(values) == 0 or np.ptp(others) == 0:
        raise InputError("all the scores are equal, so they have no ranks.")
    return float(scipy.stats.spearmanr(values, others).statistic)
