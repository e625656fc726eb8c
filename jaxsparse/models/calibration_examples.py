"""Examples to calibrate an encoder on, and others to measure it on."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.encoder_tokenizer import Encoded
from jaxsparse.models.examples import Example, read_examples
from jaxsparse.models.text import TextFile
from jaxsparse.storage.errors import PathLike

TOKENS = 12_000
FEWEST_EXAMPLES = 256
"""By default, calibration takes examples until it has both of these."""
HELD_OUT = 256

_ONE_IN = 5
"""A short file gives up one example in this many, to measure on."""
_TOKENS_PER_INPUT = 1
"""With fewer tokens than inputs, a layer can fit them exactly however it does on others."""


@dataclasses.dataclass(frozen=True)
class ExampleOptions:
    """Which examples `prune` calibrates and measures an encoder on.

    Attributes:
        text: A file to calibrate on: an example on each line, JSON Lines, CSV or TSV. Or a list of
            texts or of `Example`s. They need no labels.
        examples: How many to calibrate on. By default, enough for 12,000 tokens and at least 256.
            Distillation trains on all that are not held out.
        eval_text: A file or a list to measure on. By default, examples held out from `text`.
        eval_examples: How many to measure on. By default all of `eval_text`, or else 256.
        encoding: That of the files.
        column: The field of their records that holds the text, if that is not `text`.
        pair_column: The field that holds a second text, if that is not `text_pair`.
        seed: Chooses the examples.

    Example:
        >>> reviews = js.models.ExampleOptions("reviews.csv", column="body", examples=2000)
    """

    text: PathLike | Sequence[Example | str]
    _: dataclasses.KW_ONLY
    examples: int | None = None
    eval_text: PathLike | Sequence[Example | str] | None = None
    eval_examples: int | None = None
    encoding: str = "utf-8"
    column: str | None = None
    pair_column: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("examples", "eval_examples"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        check_integer("seed", self.seed, least=0)


@dataclasses.dataclass(frozen=True)
class CalibrationExamples:
    """The examples of a run. No held-out example is among the others.

    Attributes:
        calibration: Those to prune on.
        training: Those to distil on, in random order. They start with `calibration`.
        held_out: Those to measure on.
        seed: That of their choice.
    """

    calibration: list[Example]
    training: list[Example]
    held_out: list[Example]
    seed: int = 0


def choose_examples(model: Encoder, data: Any) -> CalibrationExamples:
    """The examples for any `data` that `prune` takes. They are drawn, as a file may be sorted."""
    options = data if isinstance(data, ExampleOptions) else ExampleOptions(data)
    given = _read(options.text, options)
    if options.eval_text is None or _same_file(options.text, options.eval_text):
        shuffled = _shuffled(_distinct(given), options.seed)
        count = options.eval_examples or min(HELD_OUT, math.ceil(len(shuffled) / _ONE_IN))
        held_out = shuffled[:count]
        training = shuffled[count:]
    else:
        held_out = _shuffled(_read(options.eval_text, options), options.seed)
        _require_count(len(held_out), options.eval_examples, "to measure on", "--eval-examples")
        held_out = held_out[: options.eval_examples]
        training = _shuffled(_distinct(given, apart_from=held_out), options.seed)

    if not training:
        raise InputError(
            f"The data has {counted(len(_distinct(given)), 'distinct example')}, and all are held "
            "out to measure on, so none is left to calibrate on. Give more data, or a smaller "
            "--eval-examples (in Python, eval_examples=)."
        )
    purpose = "to calibrate on, beside those held out"
    _require_count(len(training), options.examples, purpose, "--examples")
    calibration = []
    tokens = 0
    for example in training[: options.examples]:
        calibration.append(example)
        tokens += sum(len(each.ids) for each in encode(model, [example]))
        if options.examples is None and tokens >= TOKENS and len(calibration) >= FEWEST_EXAMPLES:
            break
    chosen = CalibrationExamples(calibration, training, held_out, options.seed)
    _require_tokens(model, tokens, chosen, options)
    return chosen


def encode(model: Encoder, examples: Iterable[Example]) -> list[Encoded]:
    """The model's inputs. An embedder reads the two texts of a pair apart."""
    encoded = []
    for example in examples:
        if model.task == "embedding" and example.pair is not None:
            encoded += [model.encode(example.text), model.encode(example.pair)]
        else:
            encoded.append(model.encode(example.text, example.pair))
    return encoded


def _read(source: Any, options: ExampleOptions) -> list[Example]:
    if isinstance(source, str | os.PathLike):
        file = TextFile(Path(source), options.encoding, options.column, options.pair_column)
        return read_examples(file)
    if source is None:
        raise InputError(
            "An encoder cannot write its own text, so it needs examples like those that it will "
            "get. Give them as --calibrate FILE (in Python, as data). They need no labels."
        )
    listed = list(source) if isinstance(source, Iterable) else []
    if not listed or not all(isinstance(each, Example | str) for each in listed):
        raise InputError(
            f"The data is a {type(source).__name__} that holds no examples. An encoder takes a "
            "file, a list of texts or of js.models.Example, or js.models.ExampleOptions."
        )
    return [each if isinstance(each, Example) else Example(each) for each in listed]


def _same_file(first: Any, second: Any) -> bool:
    are_paths = all(isinstance(each, str | os.PathLike) for each in (first, second))
    return are_paths and Path(first).samefile(second)


def _distinct(examples: Iterable[Example], apart_from: Iterable[Example] = ()) -> list[Example]:
    """The first of each text. A repeat adds nothing, and could be on both sides of the split."""
    seen = {(example.text, example.pair) for example in apart_from}
    distinct = []
    for example in examples:
        if (example.text, example.pair) not in seen:
            seen.add((example.text, example.pair))
            distinct.append(example)
    return distinct


def _shuffled(examples: list[Example], seed: int) -> list[Example]:
    order = np.random.default_rng(seed).permutation(len(examples))
    return [examples[index] for index in order]


def _require_count(found: int, wanted: int | None, purpose: str, flag: str) -> None:
    if wanted is not None and found < wanted:
        raise InputError(
            f"The data has {counted(found, 'example')} {purpose}, but {wanted:,} were asked for. "
            f"Repeats count once. Give more data, or a smaller {flag}."
        )


def _require_tokens(
    model: Encoder, tokens: int, chosen: CalibrationExamples, options: ExampleOptions
) -> None:
    c = model.config
    widest = max(c.width, *(c.block(index).mlp_width for index in range(c.depth)))
    least = _TOKENS_PER_INPUT * widest
    if tokens >= least:
        return
    count = len(chosen.calibration)
    needed = math.ceil(least * count / max(tokens, 1))
    if options.examples is not None and count < len(chosen.training):
        remedy = "Give a larger --examples (in Python, examples=), or leave it out."
    elif options.eval_examples is not None:
        remedy = "Give more data, or a smaller --eval-examples (in Python, eval_examples=)."
    else:
        remedy = "Give more data."
    message = (
        f"There is too little to calibrate on: {counted(tokens, 'token')} in "
        f"{counted(count, 'distinct example')}, beside {len(chosen.held_out):,} to measure on. "
        f"This model needs at least {least:,} tokens, or about {needed:,} such examples, and does "
        f"better with {max(TOKENS, least):,} tokens. {remedy}"
    )
    raise InputError(printable(message))
