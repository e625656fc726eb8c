"""Text to calibrate a language model on: a file's, the model's own, or both."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse.core.checks import check_fraction, check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models.checks import as_windows, check_ids
from jaxsparse.models.generation import stream
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.text import TextFile
from jaxsparse.models.windows import TextWindows, after_prefix
from jaxsparse.storage.errors import PathLike

WINDOWS = 32
HELD_OUT = 8
GENERATED = 0.5
"""The share of the model's own text beside a file's."""

_CACHE_BYTES = 2**30
_ONE_IN = 5
"""A short file gives up one window in this many, to measure on."""


def sample_windows(
    model: LanguageModel,
    params: PyTree,
    count: int,
    length: int | None = None,
    *,
    key: jax.Array,
    offload: bool = False,
    progress: bool = True,
) -> np.ndarray:
    """Text that the model writes from its start token at temperature 1, as `(count, length)` ids.

    It calibrates a model with no data set, and covers all that the model knows. Each window
    starts with `model.prompt_start`, as a prompt does. `offload` is as for `generate`.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> js.models.sample_windows(model, params, 2, 8, key=jax.random.key(0)).shape
        (2, 8)
    """
    length = model.window_length(length)
    c = model.config
    prefix = model.prompt_start
    if not prefix and model.start_token is None:
        raise InputError(
            "config.json has no bos_token_id or eos_token_id in the vocabulary, so the model "
            "cannot start a text. Use a file alone: --calibrate TEXT --generated 0."
        )
    window_bytes = 2 * 4 * c.depth * c.key_heads * c.head_size * length
    most_at_once = max(_CACHE_BYTES // window_bytes, 1)
    rounds = math.ceil(check_integer("count", count) / most_at_once)
    batch = math.ceil(count / rounds)
    prompt = np.tile(np.array(prefix or [model.start_token]), (batch, 1))
    tokens = length - len(prefix)
    steps = []
    with progress_bar("Writing text", rounds * tokens, not progress) as advance:
        for each in jax.random.split(key, rounds):
            options: dict[str, Any] = {"temperature": 1.0, "key": each, "offload": offload}
            # Not held in a name, so that only the copy that the steps update stays in memory.
            for ids in stream(
                model.decode,
                params,
                prompt,
                model.empty_cache(len(prompt), length),
                tokens,
                **options,
            ):
                steps.append(ids)
                advance()
    written = np.reshape(steps, (rounds, tokens, -1)).swapaxes(1, 2).reshape(-1, tokens)
    return after_prefix(prefix, written[:count])


Source = Path | str | None
"""Where windows come from: a file, `GIVEN` for the caller's ids, or None for the model itself."""

GIVEN = "the given ids"


@dataclasses.dataclass(frozen=True)
class CalibrationText:
    """Windows of token ids, by their source.

    Attributes:
        calibration: Those to prune and to train on.
        held_out: Others, to measure perplexity on.
    """

    calibration: dict[Source, np.ndarray]
    held_out: dict[Source, np.ndarray]

    def batches(self) -> np.ndarray:
        """One window each, mixed so that training meets both kinds throughout."""
        windows = np.concatenate(list(self.calibration.values()))
        return np.random.default_rng(0).permutation(windows)[:, None]


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """Which text `prune` calibrates and measures on.

    Attributes:
        text: A file to calibrate on: plain text, JSON Lines, CSV or TSV.
        windows: How many to calibrate on, by default 32. Without a number, the model's own text
            makes up for what a short file lacks.
        generated: The share of them that the model writes, beside a file. By default half, or none
            if it is offloaded, since each token then takes a transfer of all the weights.
        eval_text: A file to measure on. By default, more of the kinds that calibrate.
        eval_windows: How many of each kind to measure on, by default 8.
        length: The tokens in a window, by default 512 or the most that the model takes.
        encoding: That of the files.
        column: The field of their records that holds the text, if that is not `text`.
        seed: For the model's own text.

    Example:
        >>> only_the_file = js.models.TextOptions("reviews.csv", column="body", generated=0)
    """

    text: PathLike | None = None
    _: dataclasses.KW_ONLY
    windows: int | None = None
    generated: float | None = None
    eval_text: PathLike | None = None
    eval_windows: int | None = None
    length: int | None = None
    encoding: str = "utf-8"
    column: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("windows", "eval_windows", "length"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        check_integer("seed", self.seed, least=0)
        if self.generated is None:
            return
        if self.text is None or check_fraction("generated", self.generated) == 1:
            raise InputError(
                "generated is a share below 1, beside a file. For the model's own text alone, give "
                "neither."
            )


def gather_text(
    model: LanguageModel, params: PyTree, data: Any, *, offload: bool, progress: bool
) -> CalibrationText:
    """The windows for any `data` that `prune` takes."""
    if data is None or isinstance(data, str | os.PathLike):
        data = TextOptions(data)
    if not isinstance(data, TextOptions):
        windows = as_windows("data", data)
        check_ids(windows, model.config.vocab)
        model.window_length(windows.shape[1])
        return CalibrationText({GIVEN: windows.astype(np.int32)}, {})

    generated = data.generated
    if generated is None:
        generated = 0 if offload else GENERATED
    # The files come first, so that their faults show early. The model writes the rest.
    calibration, held_out = _read_files(model, data, generated)
    missing = (data.windows or WINDOWS) - sum(map(len, calibration.values()))
    if missing and (data.text is None or generated):
        extra = 0 if data.eval_text else data.eval_windows or HELD_OUT
        key = jax.random.key(data.seed)
        own = sample_windows(
            model, params, missing + extra, data.length, key=key, offload=offload, progress=progress
        )
        calibration[None] = own[:missing]
        if extra:
            held_out[None] = own[missing:]
    return CalibrationText(calibration, held_out)


def _read_files(
    model: LanguageModel, options: TextOptions, generated: float
) -> tuple[dict[Source, np.ndarray], dict[Source, np.ndarray]]:
    """The files' windows to calibrate on, and those to measure on."""

    def read(path: Path, most: int) -> TextWindows:
        file = TextFile(path, options.encoding, options.column)
        return TextWindows(file, model.tokenizer, model.window_length(options.length), most)

    text = None if options.text is None else Path(options.text)
    eval_text = text if options.eval_text is None else Path(options.eval_text)
    one_file = text is not None and eval_text is not None and eval_text.samefile(text)
    most_held_out = options.eval_windows or HELD_OUT

    calibration: dict[Source, np.ndarray] = {}
    held_out: dict[Source, np.ndarray] = {}
    if eval_text is not None and not one_file:
        windows = read(eval_text, most_held_out)
        windows.require(options.eval_windows or 1)
        held_out[eval_text] = windows.ids
    if text is not None:
        wanted = math.ceil(round((options.windows or WINDOWS) * (1 - generated), 6))
        windows = read(text, wanted + _ONE_IN * most_held_out)
        windows.require(1)
        found = len(windows.ids)
        spare = 0
        if one_file:
            spare = options.eval_windows or min(most_held_out, math.ceil(found / _ONE_IN))
        count = wanted if options.windows else min(wanted, max(found - spare, 1))
        windows.require(count + spare)
        calibration[text] = windows.ids[:count]
        if one_file:
            held_out[text] = windows.ids[count : count + most_held_out]
    return calibration, held_out
