"""Files that a release once wrote must always open. Add to tests/data/formats; never edit it."""

from pathlib import Path

import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.storage.manifest import VERSIONS
from tests.storage.helpers import KINDS, assert_same, manifest_of, read_by_specification

FOLDER = Path(__file__).parents[1] / "data" / "formats"

MASKS = {
    "fc/kernel": np.array([[1, 0, 0, 1, 1], [0, 1, 1, 0, 0], [1, 0, 0, 0, 1]], bool),
    "rare/é": np.array([1, 1, 0], bool),
}
TILED = {
    "odd": np.arange(11 * 19).reshape(11, 19) ** 2 % 7 < 2,
    "whole bytes": np.arange(3 * 5 * 32).reshape(3, 5, 32) ** 2 % 11 < 4,
}
PARAMS = {
    "fc": {
        "kernel": np.array([[1.5, 0, 0, -2, 0], [0, 3, 0.25, 0, 0], [-8, 0, 0, 0, 7]], "bfloat16"),
        "bias": np.float32([0.5, -1, 2, 0, 4]),
    },
    "rare": {"é": np.array([0.5, -3, 0], "float8_e3m4")},
    "steps": [np.array(12, np.int32)],
}


@pytest.mark.parametrize("version", range(1, VERSIONS["masks"] + 1))
@pytest.mark.parametrize("kind", KINDS)
def test_mask_stores(kind, version):
    path = FOLDER / f"masks-v{version}.{kind}"
    assert_same(js.load_masks(path), MASKS | TILED)
    assert_same(read_by_specification(path)[1], MASKS | TILED)
    assert all("tile" in manifest_of(path)["tensors"][name] for name in TILED)


@pytest.mark.parametrize("version", range(1, VERSIONS["checkpoint"] + 1))
def test_checkpoints(version):
    path = FOLDER / f"checkpoint-v{version}.safetensors"
    params, masks = js.load(path)
    assert params["steps"] == [12]
    assert_same(js.state_dict(params), js.state_dict(PARAMS))
    assert_same(masks, MASKS)
    assert_same(read_by_specification(path)[0], js.state_dict(PARAMS))


def test_the_writer_has_not_drifted_within_a_version(file):
    js.save(file, PARAMS, MASKS)
    released = FOLDER / f"checkpoint-v{VERSIONS['checkpoint']}.safetensors"
    assert file.read_bytes() == released.read_bytes()
