"""The right answers of examples: labels as class indices, and scores as numbers."""

import json
import math
import re
from collections.abc import Container, Sequence
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import some
from jaxsparse.models.examples import Example

_MISSING = ("", "null", "nan", "na", "n/a", "#n/a")
_BOOLEANS = {"false": 0, "true": 1}
_UNLABELLED = -1  # As in the test sets on the Hugging Face Hub.
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def class_indices(examples: Sequence[Example], names: Sequence[str]) -> dict[int, int]:
    """The class of each labelled example, by its position. Labels are all names, or all indices."""
    by_name = {_value(_plain(name)): index for index, name in enumerate(names)}
    by_index: dict[str | int, int] = {index: index for index in range(len(names))}
    texts = _given([example.label for example in examples], unless=by_name)
    labels = {position: _value(text) for position, text in texts.items()}
    if _UNLABELLED not in by_name:
        _refuse_signs(set(labels.values()), names)
        labels = {position: label for position, label in labels.items() if label != _UNLABELLED}

    unknown = []
    for classes in (by_name, by_index):
        unknown.append([position for position, label in labels.items() if label not in classes])
        if not unknown[-1]:
            return {position: classes[label] for position, label in labels.items()}
    position = min(unknown, key=len)[0]
    raise InputError(
        f"{_where(examples, position)} has the label {_shown(examples[position].label)}. Give all "
        f"the labels as names or all as indices: {_classes(names)}."
    )


def scores(examples: Sequence[Example]) -> dict[int, float]:
    """The score of each example that has one, by its position."""
    texts = _given([example.score for example in examples])
    _refuse_unclear_commas(examples, texts)
    numbers = {}
    for position, text in texts.items():
        numbers[position] = _number(text)
        if not math.isfinite(numbers[position]):
            raise InputError(
                f"{_where(examples, position)} has the score {_shown(text)}, which is no number."
            )
    return numbers


def _refuse_signs(labels: set[str | int], names: Sequence[str]) -> None:
    """Sentiment is often -1 and 1, or -1, 0 and 1. Its negative examples must not be dropped."""
    if labels in ({-1, 1}, {-1, 0, 1}) and len(labels) <= len(names):
        raise InputError(
            "the label -1 may be a class here, or mean that there is none. Give the model's own "
            f"classes: {_classes(names)}."
        )


def _refuse_unclear_commas(examples: Sequence[Example], texts: dict[int, str]) -> None:
    with_comma = {position: text for position, text in texts.items() if "," in text}
    has_points = any("." in text for text in texts.values())
    if with_comma and (has_points or all(map(_THOUSANDS.fullmatch, with_comma.values()))):
        position, text = next(iter(with_comma.items()))
        raise InputError(
            f"{_where(examples, position)} has the score {_shown(text)}, whose comma may or may "
            "not be a decimal point. Write the scores as 1234.5."
        )


def _given(values: Sequence[Any], unless: Container[Any] = ()) -> dict[int, str]:
    """The values that are not empty, as plain text, by position. A class may be named "NA"."""
    texts = {}
    for position, value in enumerate(values):
        text = _plain(value)
        if value is not None and (text in unless or text not in _MISSING):
            texts[position] = text
    return texts


def _plain(value: Any) -> str:
    return str(value).strip().lower().replace("\N{MINUS SIGN}", "-")


def _number(text: str) -> float:
    try:
        return float(_BOOLEANS.get(text, text.replace(",", ".")))
    except ValueError:
        return math.nan


def _value(text: str) -> str | int:
    """A label as a whole number if it is one, as "1.0" and "true" are."""
    number = _number(text)
    return int(number) if number.is_integer() else text


def _classes(names: Sequence[str]) -> str:
    return some((f"{index} is {name}" for index, name in enumerate(names)), 6)


def _where(examples: Sequence[Example], position: int) -> str:
    line = examples[position].line
    return f"example {position}" if line is None else f"line {line}"


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)[:40]
