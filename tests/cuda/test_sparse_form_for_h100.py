"""What XLA makes of a training step in sparse form for an H100: its FLOPs and its scratch."""

import math

import pytest

import jaxsparse as js
from tests.cuda.h100 import Program
from tests.programs import KEY, sparse_form_step

SHAPE = (4096, 4096)
LAYERS = 4
ROWS = 256
LAYER_BYTES = 4 * math.prod(SHAPE)
# Three matmuls for each layer, but the first one's input needs no gradient.
DENSE_FLOPS = (3 * LAYERS - 1) * 2 * ROWS * math.prod(SHAPE)


def compiled(pattern, method=None):
    return Program(*sparse_form_step(SHAPE, pattern, method, LAYERS, ROWS), donate=(0, 1))


@pytest.mark.parametrize("per_output", [True, False])
def test_blocks_cost_their_share_of_the_dense_flops(per_output):
    program = compiled(js.Block(0.875, (128, 128), per_output))
    assert program.matmul_flops() == DENSE_FLOPS / 8
    assert program.scratch <= 2 * LAYER_BYTES
    assert not program.waits()


def test_single_weights_are_unpacked_one_layer_at_a_time():
    program = compiled(js.Unstructured(0.95))
    assert program.matmul_flops() == DENSE_FLOPS
    assert program.scratch <= 2.5 * LAYER_BYTES
    assert not program.waits()


def test_between_refreshes_the_host_waits_once():
    program = compiled(js.Block(0.875, (128, 128), per_output=True), js.SET(end=999, key=KEY))
    assert [each.opcode for each in program.waits()] == ["conditional"]
    assert program.scratch <= 2 * LAYER_BYTES
