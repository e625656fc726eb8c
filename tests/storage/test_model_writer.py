"""The writer of a model's files takes named tensors, whichever the source had."""

import json

import numpy as np
import pytest

from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.model_writer import ModelWriter
from jaxsparse.storage.streams import in_memory
from tests.cli.helpers import read_tensors, tensors_of, write_folder

TENSORS = tensors_of({"a.weight": (4, 4), "b.weight": (4, 4), "c.weight": (4, 4)})


@pytest.mark.parametrize("over_an_old_copy", [False, True])
def test_tensors_may_be_left_out_and_added_and_the_index_follows(tmp_path, over_an_old_copy):
    source = write_folder(tmp_path / "in", TENSORS, shards=3)
    output = tmp_path / "out"
    added = np.ones(3, np.float32)
    with open_model(source) as files:
        if over_an_old_copy:
            ModelWriter(files, output).write(files.tensors)
        tensors = {"b.weight": files.tensors["b.weight"], "d.bias": in_memory("d.bias", added)}
        ModelWriter(files, output, force=over_an_old_copy).write(tensors)

    expected = {"b.weight": TENSORS["b.weight"], "d.bias": added}
    np.testing.assert_equal(read_tensors(output), expected)
    index = json.loads((output / "model.safetensors.index.json").read_text())
    shards = {
        "b.weight": "model-00002-of-00003.safetensors",
        "d.bias": "model-00003-of-00003.safetensors",
    }
    assert index == {"metadata": {"total_size": 4 * (16 + 3)}, "weight_map": shards}
    assert {file.name for file in output.iterdir()} == {
        "model.safetensors.index.json",
        *shards.values(),
    }
