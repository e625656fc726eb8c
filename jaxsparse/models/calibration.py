"""Text to calibrate a language model on: a file's, the model's own, or both."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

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

WINDOWS = 96
HELD_OUT = 8
GENERATED = 0.5
"""The share of the model's own text beside a file's."""

_ONE_IN = 5
"""A short file gives up one window in this many, to measure on."""

_MOST_TEXTS = 4
_SHORTEST_TEXT = 128
"""Short texts calibrate as well as long ones, and take less than half the time to write."""

_FEWER_WINDOWS = 64
"""For chats, which need whole windows, and for a file alone. Short texts save no time there."""

_PASSAGE = 16
_REPEATED = 0.1
"""The share of the passages, of that many tokens, that `with_repeats` replaces."""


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
        windows: How many to calibrate on, by default 96, 64 for chats or a file alone, and 4 if
            only blocks are removed. Without a number, the model's own text makes up for what a
            short file lacks.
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


class TextNeeds(NamedTuple):
    """What a recipe needs of its text.

    Attributes:
        windows: How many to calibrate on, unless the user says.
        repeats: Whether the model's own plain text repeats some of its passages.
    """

    windows: int = WINDOWS
    repeats: bool = False


def gather_text(
    model: LanguageModel,
    params: PyTree,
    data: Any,
    needs: TextNeeds,
    *,
    offload: bool,
    progress: bool,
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
    writes = data.text is None or generated > 0
    chat = writes and chat_headers(model, data.chat) is not None
    total = data.windows or needs.windows
    if not data.windows and (chat or not writes):
        total = min(total, _FEWER_WINDOWS)
    # The files come first, so that their faults show early. The model writes the rest.
    calibration, held_out = _read_files(model, data, total, generated)
    check_same("data", (list(calibration.values()), list(held_out.values())))
    missing = total - sum(map(len, calibration.values()))
    if not missing or not writes:
        return CalibrationText(calibration, held_out)
    extra = 0 if data.eval_text else data.eval_windows or HELD_OUT
    length = model.window_length(data.length)
    check_same("options", (missing, extra, length, data.seed, chat))
    own = sample_windows(
        model,
        params,
        missing + extra,
        length,
        key=jax.random.key(data.seed),
        texts=1 if chat else _texts_per_window(length),
        chat=chat,
        offload=offload,
        progress=progress,
    )
    repeats = needs.repeats and not chat
    calibration[None] = with_repeats(own[:missing], data.seed) if repeats else own[:missing]
    if extra:
        held_out[None] = own[missing:]
    return CalibrationText(calibration, held_out, chat, data.seed)


def with_repeats(windows: np.ndarray, seed: int) -> np.ndarray:
    """The windows, with some passages replaced by copies of earlier ones.

    Real text repeats names and phrases far more than sampled text does. Without that, the heads
    that copy from the context look idle, and are the first to be removed.
    """
    rng = np.random.default_rng(seed)
    windows = windows.copy()
    starts = range(2 * _PASSAGE, windows.shape[1] - _PASSAGE + 1, _PASSAGE)
    for window in windows:
        for start in starts:
            if rng.random() < _REPEATED:
                source = rng.integers(1, start - _PASSAGE)  # The first may be a start token.
                window[start : start + _PASSAGE] = window[source : source + _PASSAGE]
    return windows


def _texts_per_window(length: int) -> int:
    return min(max(length // _SHORTEST_TEXT, 1), _MOST_TEXTS)


def _read_files(
    model: LanguageModel, options: TextOptions, total: int, generated: float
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
        wanted = math.ceil(round(total * (1 - generated), 6))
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
