"""What XLA makes of the library for an H100, at the size of a 7B model's MLP.

`nox -s cuda_compile` runs this, with XLA's CUDA compiler and no GPU.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxsparse as js
from jaxsparse.oneshot import fitting
from tests import programs
from tests.cuda.h100 import Program
from tests.programs import DENSE_STEPS, PROGRAMS, PRUNING, SOLVERS, TABLE_STEPS, array

SHAPE = (4096, 14336)
WEIGHTS = math.prod(SHAPE)
SMALL = 2**20  # Bytes that do not follow the size of a weight.


@functools.cache
def compiled(name):
    is_step = name in DENSE_STEPS | TABLE_STEPS
    return Program(*PROGRAMS[name](SHAPE), donate=(0, 1) if is_step else ())


def sorts(program, size):
    radix = [each for each in program.find("custom-call") if "cub_sort" in each.line]
    return [each.line for each in program.find("sort") + radix if each.size >= size]


def test_the_reader_sees_what_the_other_tests_deny():
    def wasteful(x, y, flag):
        y = jax.lax.cond(flag, jnp.sort, lambda y: y, y)
        y = jax.lax.while_loop(lambda y: y[0] < 9, lambda y: y + 1, y)
        return x, jax.lax.fori_loop(0, 100, lambda _, y: jnp.roll(y, 1), y)

    program = Program(wasteful, array(2**20), array(64), array(dtype=bool))
    assert [each.opcode for each in program.waits()] == ["conditional", "while"]
    assert [each.size for each in program.copies(2**20)] == [2**20]
    assert len(sorts(program, 64)) == 1
    assert 100 <= program.launches() < 500


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_goes_through_the_host(name):
    program = compiled(name)
    targets = re.findall(r'custom_call_target="([^"]*)"', program.text)
    assert not [each for each in targets if not re.search("cublas|cusolver|cub_sort", each)]
    assert not program.find("infeed", "outfeed", "send", "recv")


@pytest.mark.parametrize("name", DENSE_STEPS)
def test_a_step_over_three_layers(name):
    program = compiled(name)
    refreshes = name in ("Gradual", "ACDC", "RigL", "SET")
    assert [each.opcode for each in program.waits()] == ["conditional"] * refreshes
    assert not sorts(program, min(SHAPE))
    # A swap needs the old masks beside the new, which costs it two copies of each mask.
    copied = [each.type.split("[")[0] for each in program.copies(WEIGHTS // 8)]
    assert set(copied) <= {"RigL": {"pred"}, "SET": {"u8"}}.get(name, set())
    bytes_a_weight = {"STE": 4, "Gradual": 4, "ACDC": 4, "RigL": 5, "SET": 10}.get(name, 0)
    assert program.scratch <= bytes_a_weight * 3 * WEIGHTS + SMALL


@pytest.mark.parametrize("name", TABLE_STEPS)
def test_a_step_over_three_masked_tables(name):
    program, batch = compiled(name), programs.TOKENS * SHAPE[0]
    assert [each.opcode for each in program.waits()] == ["conditional"]
    assert not sorts(program, programs.TOKENS + 1)
    assert not program.copies(batch + 1)
    assert program.scratch <= 10 * 4 * batch


def test_tables_without_masks_need_no_conditional():
    params = {"table": array(*SHAPE)}
    tx = js.embedding.adagrad(0.1)

    def step(params, state, grad):
        updates, state = tx.update({"table": grad}, state, params)
        return js.embedding.apply_updates(params, updates), state

    grad = js.embedding.RowGrad(array(8, dtype=jnp.int32), array(8, SHAPE[1]))
    assert not Program(step, params, jax.eval_shape(tx.init, params), grad, donate=(0, 1)).waits()


def test_optax_applies_each_masked_table_under_its_own_conditional():
    step = programs.table_step(SHAPE, count=2, apply=optax.apply_updates)
    assert len(Program(*step, donate=(0, 1)).waits()) == 2


@pytest.mark.parametrize("name", PRUNING)
def test_pruning_sorts_only_for_lamp_and_has_bounded_scratch(name):
    program = compiled(name)
    assert bool(sorts(program, WEIGHTS)) == (name == "lamp")
    bytes_a_weight = {"per output": 40, "lamp": 40, "random 16:32": 14}.get(name, 5)
    assert program.scratch <= bytes_a_weight * WEIGHTS


@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_multiply_at_the_highest_precision(name):
    program = compiled(name)
    dots = [each.line for each in program.find("dot")]
    gemms = [
        each.line for each in program.find("custom-call") if "gemm_backend_config" in each.line
    ]
    assert bool(dots + gemms) == ("Wanda" not in name)
    assert all("operand_precision={highest,highest}" in line for line in dots)
    assert all('"operand_precision":["HIGHEST","HIGHEST"]' in line for line in gemms)
    assert program.scratch <= 4.5 * 4 * max(SHAPE) ** 2  # In Gram matrices.


@pytest.mark.parametrize("name", ["SparseGPT 2:4", "SparseGPT 50%"])
def test_sparsegpt_launches_few_kernels_and_never_waits(name):
    assert compiled(name).launches() < 25_000
    assert not compiled(name).waits()


def test_the_error_of_one_shot_includes_rounding_to_the_weights_dtype():
    narrow, wide = array(256, 256, dtype=jnp.bfloat16), array(256, 256)
    program = Program(fitting._finished, narrow, wide, wide, array(256, 256, dtype=bool), wide)
    # The old weight gives only its dtype, so what is widened here is the rounded new one.
    assert [each for each in program.find("convert") if each.type.startswith("f32[256,256]")]


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(("kind", "share"), [("2:4", 0.6), ("50%", 0.6), ("90%", 0.25)])
def test_a_sparse_product_of_few_rows_is_one_kernel_over_the_packed_bytes(kind, share, rows):
    program = Program(*programs.sparse_product(SHAPE, kind, rows))
    assert program.launches() == 1
    assert program.scratch <= SMALL
    assert program.memory.argument_size_in_bytes <= share * 2 * WEIGHTS


@pytest.mark.parametrize("kind", ["2:4", "90%"])
def test_sparse_products_of_many_rows_unpack_one_layer_at_a_time(kind):
    def model(x, weights):
        for weight in weights:
            x = js.sparse_matmul(x, weight)[:, : SHAPE[0]]
        return x

    x, weight = array(256, SHAPE[0], dtype=jnp.bfloat16), programs.sparse_weight(SHAPE, kind)
    assert Program(model, x, [weight] * 4).scratch <= 1.5 * 2 * WEIGHTS
