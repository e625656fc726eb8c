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
from jaxsparse.models.chat_files import ChatFile
from jaxsparse.models.chat_turns import chat_headers
from jaxsparse.models.checks import as_windows, check_ids
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.sampling import sample_windows
from jaxsparse.models.windows import TextWindows
from jaxsparse.storage.errors import PathLike
from jaxsparse.storage.saved_steps import check_same

WINDOWS = 32
HELD_OUT = 8
GENERATED = 0.5
"""The share of the model's own text beside a file's."""

_ONE_IN = 5
"""A short file gives up one window in this many, to measure on."""


Source = Path | str | None
"""Where windows come from: a file, `GIVEN` for the caller's ids, or None for the model itself."""

GIVEN = "the given ids"


@dataclasses.dataclass(frozen=True)
class CalibrationText:
    """Windows of token ids, by their source.

    Attributes:
        calibration: Those to prune and to train on.
        held_out: Others, to measure perplexity on.
        own_is_chat: Whether the model wrote its own within its chat template.
        seed: That of the model's own.
    """

    calibration: dict[Source, np.ndarray]
    held_out: dict[Source, np.ndarray]
    own_is_chat: bool = False
    seed: int = 0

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
        chat: Whether the model writes conversations, as for `sample_windows`.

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
    chat: bool | None = None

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
    check_same("data", (list(calibration.values()), list(held_out.values())))
    missing = (data.windows or WINDOWS) - sum(map(len, calibration.values()))
    if not missing or (data.text is not None and not generated):
        return CalibrationText(calibration, held_out)
    extra = 0 if data.eval_text else data.eval_windows or HELD_OUT
    chat = chat_headers(model, data.chat) is not None
    check_same("options", (missing, extra, model.window_length(data.length), data.seed, chat))
    own = sample_windows(
        model,
        params,
        missing + extra,
        data.length,
        key=jax.random.key(data.seed),
        chat=chat,
        offload=offload,
        progress=progress,
    )
    calibration[None] = own[:missing]
    if extra:
        held_out[None] = own[missing:]
    return CalibrationText(calibration, held_out, chat, data.seed)


def _read_files(
    model: LanguageModel, options: TextOptions, generated: float
) -> tuple[dict[Source, np.ndarray], dict[Source, np.ndarray]]:
    """The files' windows to calibrate on, and those to measure on."""

    def read(path: Path, most: int) -> TextWindows:
        file = ChatFile(path, options.encoding, options.column, model_folder=model.folder)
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
