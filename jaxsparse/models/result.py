"""What `prune` returns: the model, and what it cost and scored after each stage."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxsparse.core.messages import counted, printable
from jaxsparse.core.paths import PyTree
from jaxsparse.core.tables import table_lines
from jaxsparse.models.calibration import CalibrationText, Source
from jaxsparse.models.language_model import LanguageModel


class Measures(NamedTuple):
    """What a model costs without its masked weights, and how well it predicts unseen text.

    Attributes:
        parameters: How many it has.
        block_flops: The FLOPs per token, without the output layer.
        flops: All its FLOPs per token.
        perplexities: On the held-out windows of each source.
    """

    parameters: int
    block_flops: float
    flops: float
    perplexities: dict[Source, float]


@dataclasses.dataclass(frozen=True, repr=False)
class PrunedModel:
    """A pruned model. It unpacks as `model, params`, and prints as a table of its `stages`.

    Attributes:
        model: The model, with the new sizes if it lost heads or MLP units.
        params: Its params, as NumPy arrays in the checkpoint's dtypes.
        masks: The masks of a pattern, by path.
        text: The windows that it was calibrated and measured on.
        stages: The `Measures` of the `"dense"`, the `"pruned"` and any `"distilled"` model.
    """

    model: LanguageModel
    params: PyTree
    masks: dict[str, Any]
    text: CalibrationText
    stages: dict[str, Measures]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.params))

    def __repr__(self) -> str:
        return "\n".join([printable(self._calibration_line()), *self._table()])

    def _calibration_line(self) -> str:
        parts = []
        for source, ids in self.text.calibration.items():
            parts.append(f"{counted(len(ids), 'window')} of {_source_name(source)}")
        length = self.text.batches().shape[-1]
        return f"Calibrated on {' and '.join(parts)}, each of {length} tokens."

    def _table(self) -> list[str]:
        stages = self.stages.values()
        rows = [
            ["Parameters", *(f"{each.parameters:,}" for each in stages)],
            ["FLOPs per token", *(f"{each.flops:,.0f}" for each in stages)],
            ["FLOPs per token, in the blocks", *(f"{each.block_flops:,.0f}" for each in stages)],
        ]
        for source, ids in self.text.held_out.items():
            title = f"Perplexity, {counted(len(ids), 'unseen window')} of {_source_name(source)}"
            rows.append([title, *(f"{each.perplexities[source]:.2f}" for each in stages)])
        return table_lines(["", *self.stages], rows, right=self.stages)


def _source_name(source: Source) -> str:
    if source is None:
        return "the dense model's text"
    return source.name if isinstance(source, Path) else source
