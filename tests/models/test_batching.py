import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from jaxsparse.models.batching import in_batches, padded_lengths


def pad(encoded, length):
    ids = np.array([np.pad(each.ids, (0, length - len(each.ids))) for each in encoded], np.int32)
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int32)}


@pytest.mark.parametrize("most", [1, 2, 3, 20])
def test_no_other_lengths_need_less_padding(most):
    sizes = np.random.default_rng(most).geometric(0.3, 60)

    def tokens(lengths):
        return sum(min(length for length in lengths if length >= size) for size in sizes)

    *others, longest = np.unique(sizes)
    choices = itertools.combinations(others, min(most - 1, len(others)))
    found = padded_lengths(sizes, most)
    assert len(found) <= most
    assert tokens(found) == min(tokens([*choice, longest]) for choice in choices)


@pytest.mark.parametrize(("count", "tokens"), [(1, 64), (101, 64), (20, 1)])
def test_each_example_is_in_one_row_and_comes_back_in_its_place(count, tokens):
    sizes = np.random.default_rng(0).integers(1, 30, count)
    encoded = [SimpleNamespace(ids=[number] * size) for number, size in enumerate(sizes, 1)]
    batches = in_batches(SimpleNamespace(pad=pad), encoded, lengths=3, tokens=tokens)

    shapes = {batch["input_ids"].shape for batch in batches}
    assert len(shapes) <= 3
    assert all(rows * length <= tokens or rows == 1 for rows, length in shapes)
    assert sum(batch["attention_mask"].sum() for batch in batches) == sizes.sum()
    rows = batches.in_order([batch["input_ids"] for batch in batches])
    assert [row[row > 0].tolist() for row in rows] == [each.ids for each in encoded]
