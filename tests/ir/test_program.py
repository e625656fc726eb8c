import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.fingerprint import fingerprint
from jaxsparse.ir.load import ALL_CALLS, load
from jaxsparse.ir.program import Program, Scan
from jaxsparse.ir.trace import trace
from tests.graph.helper import assert_close, normal, primitives

PARAMS = {"first": normal(3, 3), "stack": normal(2, 3, 3), "unused": normal(3)}
X = normal(4, 3)


def model(params, x):
    def layer(h, w):
        return jax.nn.relu(h @ w) + np.arange(3.0), h.sum()

    h = jax.jit(jax.checkpoint(lambda w, x: jnp.tanh(x @ w)))(params["first"], x)
    h, sums = jax.lax.scan(jax.checkpoint(layer), h, params["stack"], reverse=True)
    return {"out": jax.lax.cond(sums[0] > 0, jnp.sin, jnp.cos, h), "sums": sums}


def names(program):
    return [op.name for op in program.walk()]


@pytest.mark.parametrize("options", [{}, {"inline": ()}, {"inline": ALL_CALLS}])
def test_a_traced_program_computes_the_function(options):
    traced = trace(model, PARAMS, X, **options)
    outputs = jax.jit(traced.program.run)(*traced.arrays(PARAMS, X))
    assert_close(traced.result.fill(outputs), jax.jit(model)(PARAMS, X))


def test_calls_are_inlined_at_every_depth_and_custom_derivatives_on_request():
    found = set(names(trace(model, PARAMS, X).program))
    assert "custom_jvp_call" in found
    assert not found & {"jit", "remat2"}
    assert "custom_jvp_call" not in names(trace(model, PARAMS, X, inline=ALL_CALLS).program)


def test_inputs_carry_paths_and_shapes_suffice():
    traced = trace(model, *jax.eval_shape(lambda: (PARAMS, X)))
    assert {path: v.shape for path, v in traced.params.items()} == {
        "first": (3, 3),
        "stack": (2, 3, 3),
        "unused": (3,),
    }
    assert traced.program.used_inputs == [True, True, False, True]


def test_a_scan_comes_apart_and_takes_another_body():
    traced = trace(model, PARAMS, X)
    (scan,) = (op for op in traced.program.ops if isinstance(op, Scan))
    consts, carry, xs = scan.split_inputs(scan.inputs)
    assert [v.shape for v in carry] == [(4, 3)]
    assert xs == [traced.params["stack"]]
    loop = scan.around(lambda *values: [values[-2] @ values[-1], 1.0])
    h, _ = loop(*(np.zeros(v.shape, v.dtype) for v in consts), X, PARAMS["stack"])
    assert_close(h, X @ PARAMS["stack"][1] @ PARAMS["stack"][0])


def test_any_values_can_be_inputs_and_outputs():
    program = trace(lambda w, x: jnp.exp(jnp.sin(x @ w)), normal(3, 3), X).program
    product, sine, _ = program.ops
    middle = drop_dead_code(Program(product.outputs, program.ops, sine.outputs))
    assert names(middle) == ["sin"]
    assert_close(middle.run(X), [np.sin(X)])


def three_carries(carry):
    a, b, c = carry
    return a + b, jnp.sin(b), jnp.cos(c)


@pytest.mark.parametrize(
    "fn",
    [
        lambda *c: jax.lax.scan(lambda c, _: (three_carries(c), None), c, length=3)[0],
        lambda *c: jax.lax.while_loop(lambda c: c[0] < 3, three_carries, c),
        lambda *c: jax.lax.cond(c[0] > 0, three_carries, lambda c: c, c),
        lambda *c: jax.jit(three_carries)(three_carries(c)),
        lambda *c: jax.checkpoint(three_carries)(three_carries(c)),
    ],
    ids=["scan", "while", "cond", "jit", "remat"],
)
def test_dead_code_goes_inside_loops_and_calls(fn):
    whole = load(jax.make_jaxpr(fn)(1.0, 1.0, 1.0), inline=())
    first = drop_dead_code(Program(whole.inputs, whole.ops, whole.outputs[:1]))
    assert first.used_inputs == [True, True, False]
    assert "cos" not in primitives(first.run, 1.0, 1.0, 1.0)
    assert_close(first.run(1.0, 1.0, np.nan)[0], fn(1.0, 1.0, 1.0)[0])


def test_writes_to_a_mutable_array_that_is_read_are_kept():
    def fn(params, x):
        total, other = jax.new_ref(x), jax.new_ref(jnp.cos(x))
        jax.lax.fori_loop(0, 3, lambda i, _: total.__setitem__(..., total[...] + params), None)
        other[...] += 1
        return total[...]

    program = trace(fn, X, X).program
    assert "cos" not in names(program)
    assert_close(jax.jit(program.run)(X, X), [4 * X])


def test_fingerprints_match_for_the_same_function_alone():
    def of(fn, x=X):
        return fingerprint(trace(fn, PARAMS, x).program)

    assert of(model) == of(lambda *args: model(*args))
    different = [
        of(model),
        of(model, X[:2]),
        of(lambda p, x: x * 2),
        of(lambda p, x: x * 3),
        of(lambda p, x: x**2),
        of(lambda p, x: x**3),
        of(lambda p, x: x + np.arange(3.0)),
        of(lambda p, x: x + np.ones(3)),
        of(lambda p, x: x - jnp.sin(x)),
        of(lambda p, x: jnp.sin(x) - x),
    ]
    assert len(set(different)) == len(different)
