"""What `prune` returns: the model, and what it cost and scored after each stage."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxsparse.core.messages import counted, printable
from jaxsparse.core.paths import PyTree
from jaxsparse.core.tables import table_lines
from jaxsparse.core.version import __version__
from jaxsparse.models.block_choice import BATCHES_TO_CHOOSE, TOKENS_TO_CHOOSE
from jaxsparse.models.calibration import CalibrationText, Source
from jaxsparse.models.calibration_examples import CalibrationExamples
from jaxsparse.models.comparison_table import Comparison


class Measures(NamedTuple):
    """What a model costs without its masked weights, and how well it predicts unseen text.

    Attributes:
        parameters: How many it has.
        block_flops: The FLOPs per token, without a language model's output layer.
        flops: All its FLOPs per token.
        perplexities: A language model's, on the held-out windows of each source.
    """

    parameters: int
    block_flops: float
    flops: float
    perplexities: dict[Source, float]


@dataclasses.dataclass(frozen=True, repr=False)
class PrunedModel:
    """A pruned model. It unpacks as `model, params`, and prints as a table of its `stages`.

    Attributes:
        model: The model, with the new sizes if it lost blocks, heads or MLP units.
        params: Its params, as NumPy arrays in the checkpoint's dtypes.
        masks: The masks of a pattern, by path.
        text: The windows or the examples that it was calibrated and measured on.
        stages: The `Measures` of the `"dense"`, the `"pruned"` and any `"distilled"` model.
        removed_blocks: The indices that the removed blocks had.
        comparison: For an encoder, the stages on the held-out examples.
        recipe: The options that it was pruned with, as `record` has them. They lack `"distill"`
            if that changed no weight, and have `"distill_kept_step"` if its last steps were undone.
    """

    model: Any
    params: PyTree
    masks: dict[str, Any]
    text: CalibrationText | CalibrationExamples
    stages: dict[str, Measures]
    removed_blocks: tuple[int, ...] = ()
    comparison: Comparison | None = None
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def record(self) -> dict[str, Any]:
        """The recipe and the scores, for `save`. It has no text, no file's name and no timing."""
        recipe = dict(self.recipe)
        if self.removed_blocks:
            recipe["removed_blocks"] = list(self.removed_blocks)
        scores = {stage: self._scores(stage) for stage in self.stages}
        if "distill" not in recipe:
            scores.pop("distilled", None)
        return {
            "jaxsparse": __version__,
            "recipe": recipe,
            "data": _amounts(self.text),
            "scores": scores,
        }

    def _scores(self, stage: str) -> dict[str, Any]:
        measures = self.stages[stage]
        scores: dict[str, Any] = {
            "parameters": measures.parameters,
            "flops_per_token": round(measures.flops),
            "block_flops_per_token": round(measures.block_flops),
        }
        for source, perplexity in measures.perplexities.items():
            finite = perplexity if math.isfinite(perplexity) else None  # JSON has no infinity.
            scores[f"perplexity_on_{_kind(source)}"] = finite
        if self.comparison is not None:
            scores |= self.comparison.models[stage]
            del scores["latency_ms"]
        return scores

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.params))

    def __repr__(self) -> str:
        if isinstance(self.text, CalibrationText):
            return "\n".join(self._language_lines(self.text))
        return "\n".join(self._encoder_lines(self.text))

    def _language_lines(self, text: CalibrationText) -> list[str]:
        parts = []
        for source, ids in text.calibration.items():
            parts.append(f"{counted(len(ids), 'window')} of {_source_name(source, text)}")
        length = text.batches().shape[-1]
        heading = printable(f"Calibrated on {' and '.join(parts)}, each of {length} tokens.")
        if self.removed_blocks:
            count = counted(min(len(text.batches()), BATCHES_TO_CHOOSE), "window")
            tokens = min(length, TOKENS_TO_CHOOSE)
            heading += f" Blocks were chosen on the first {tokens} tokens of {count}."

        stages = self.stages.values()
        rows = [
            ["Parameters", *(f"{each.parameters:,}" for each in stages)],
            ["FLOPs per token", *(f"{each.flops:,.0f}" for each in stages)],
            ["FLOPs per token, in the blocks", *(f"{each.block_flops:,.0f}" for each in stages)],
        ]
        for source, ids in text.held_out.items():
            title = (
                f"Perplexity, {counted(len(ids), 'unseen window')} of {_source_name(source, text)}"
            )
            rows.append([title, *(f"{each.perplexities[source]:.2f}" for each in stages)])
        return [heading, *table_lines(["", *self.stages], rows, right=self.stages)]

    def _encoder_lines(self, examples: CalibrationExamples) -> list[str]:
        assert self.comparison is not None
        count = counted(len(examples.calibration), "example")
        dense = self.stages["dense"].flops
        shares = [f"{each.flops / dense:.1%}" for each in self.stages.values()]
        heading = f"Calibrated on {count}, and measured on others."
        return [heading, *self.comparison.lines(extra={"FLOPs": shares})]


def _source_name(source: Source, text: CalibrationText) -> str:
    if source is None:
        return "the dense model's chats" if text.own_is_chat else "the dense model's text"
    return source.name if isinstance(source, Path) else source


def _kind(source: Source) -> str:
    return "own_text" if source is None else "given_text"


def _amounts(text: CalibrationText | CalibrationExamples) -> dict[str, Any]:
    """How much data of each kind there was."""
    if isinstance(text, CalibrationExamples):
        return {
            "examples": len(text.calibration),
            "held_out_examples": len(text.held_out),
            "seed": int(text.seed),
        }
    amounts: dict[str, Any] = {
        "length": text.batches().shape[-1],
        "windows": {_kind(source): len(ids) for source, ids in text.calibration.items()},
        "held_out_windows": {_kind(source): len(ids) for source, ids in text.held_out.items()},
    }
    if None in text.calibration:
        amounts |= {"chat": text.own_is_chat, "seed": int(text.seed)}
    return amounts
