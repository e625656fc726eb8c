"""Text to calibrate a language model on: a file's, the model's own, or both."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models.generation import stream
from jaxsparse.models.language_model import LanguageModel

WINDOWS = 32
HELD_OUT = 8
GENERATED = 0.5
"""The share of the model's own text beside a file's."""

_CACHE_BYTES = 2**30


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

    It calibrates a model with no data set, and covers all that the model knows. `offload` is as
    for `generate`.
    """
    length, c = model.window_length(length), model.config
    if model.start_token is None:
        raise ValueError(
            "config.json has no bos_token_id or eos_token_id in the vocabulary, so the model "
            "cannot start a text. Use a file alone: --calibrate TEXT --generated 0."
        )
    window_bytes = 2 * 4 * c.depth * c.key_heads * c.head_size * length
    rounds = math.ceil(check_integer("count", count) / max(_CACHE_BYTES // window_bytes, 1))
    prompt = np.full((math.ceil(count / rounds), 1), model.start_token)
    steps = []
    with progress_bar("Writing text", rounds * length, not progress) as advance:
        for each in jax.random.split(key, rounds):
            options: dict[str, Any] = {"temperature": 1.0, "key": each, "offload": offload}
            # Not held in a name, so that only the copy that the steps update stays in memory.
            for ids in stream(
                model.decode,
                params,
                prompt,
                model.empty_cache(len(prompt), length),
                length,
                **options,
            ):
                steps.append(ids)
                advance()
    return np.reshape(steps, (rounds, length, -1)).swapaxes(1, 2).reshape(-1, length)[:count]


@dataclasses.dataclass(frozen=True)
class CalibrationText:
    """Windows of token ids, by the file that they come from. The model's own are under None.

    Attributes:
        calibration: Those to prune and to train on.
        held_out: Others, to measure perplexity on.
    """

    calibration: dict[Path | None, np.ndarray]
    held_out: dict[Path | None, np.ndarray]

    def batches(self) -> np.ndarray:
        """One window each, mixed so that training meets both kinds throughout."""
        windows = np.concatenate(list(self.calibration.values()))
        return np.random.default_rng(0).permutation(windows)[:, None]


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """Which text to use.

    Attributes:
        text: A file to calibrate on.
        windows: How many to calibrate on. Without a number, the model's own text makes up for what
            a short file lacks.
        generated: The share of them that the model writes, beside a file. By default none if it
            is offloaded, since each token then takes a transfer of all the weights.
        eval_text: A file to measure on. By default, more of the kinds that calibrate.
        eval_windows: How many of each kind to measure on.
        length: The tokens in a window.
        encoding: That of the files.
        seed: For the model's own text.
    """

    text: Path | None = None
    windows: int | None = None
    generated: float | None = None
    eval_text: Path | None = None
    eval_windows: int | None = None
    length: int | None = None
    encoding: str = "utf-8"
    seed: int = 0

    def gather(
        self, model: LanguageModel, params: PyTree, offload: bool, progress: bool
    ) -> CalibrationText:
        """Reads the files first, so that their faults show early. The model writes the rest."""
        share = (0 if offload else GENERATED) if self.generated is None else self.generated
        calibration, held_out = self._read(model, share)
        missing = (self.windows or WINDOWS) - sum(map(len, calibration.values()))
        if missing and (self.text is None or share):
            extra = 0 if self.eval_text else self.eval_windows or HELD_OUT
            count, key = missing + extra, jax.random.key(self.seed)
            own = sample_windows(
                model, params, count, self.length, key=key, offload=offload, progress=progress
            )
            calibration[None], held_out[None] = np.split(own, [missing])
        return CalibrationText(
            *(
                {name: ids for name, ids in each.items() if len(ids)}
                for each in (calibration, held_out)
            )
        )

    def _read(self, model: LanguageModel, generated: float) -> tuple[dict, dict]:
        def read(path: Path, least: int | None) -> np.ndarray:
            return model.read_windows(path, least, self.length, self.encoding)

        calibration, held_out, most = {}, {}, self.eval_windows or HELD_OUT
        same = self.text and (self.eval_text is None or self.eval_text.samefile(self.text))
        if self.eval_text and not same:
            held_out[self.eval_text] = read(self.eval_text, self.eval_windows)[:most]
        if self.text:
            wanted = math.ceil(round((self.windows or WINDOWS) * (1 - generated), 6))
            ids = read(self.text, None)
            spare = (self.eval_windows or min(most, math.ceil(len(ids) / 5))) if same else 0
            count = wanted if self.windows else min(wanted, max(len(ids) - spare, 1))
            if len(ids) < count + spare:
                read(self.text, count + spare)  # It says how much is missing.
            calibration[self.text] = ids[:count]
            if same:
                held_out[self.text] = ids[count : count + most]
        return calibration, held_out
