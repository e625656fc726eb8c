import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import load
from jaxsparse.ir.rewrite import expose, per_step, rewrite
from tests.graph.helper import assert_close, normal

X, Y = normal(3), np.float32([1, 2, 3])


def twice(f, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def until_large(f, x):
    return jax.vmap(lambda x: lax.while_loop(lambda x: f(x) + x < 9, lambda x: f(x) + x + 2, x))(x)


def with_jvp(f, x):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: (g(*primals), 7 * tangents[0]))
    return g(x)


def with_vjp(f, x):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (g(x), None), lambda _, cotangent: (7 * cotangent,))
    return g(x)


SCOPES = {
    "jit": lambda f, x: jax.jit(f)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while": twice,
    "mapped while": until_large,
    "cond": lambda f, x: lax.cond(x[0] < 99, f, jnp.negative, x),
    "platform": lambda f, x: lax.platform_dependent(x, rocm=jnp.negative, default=f),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "all of them": lambda f, x: SCOPES["scan"](
        lambda x: SCOPES["cond"](lambda x: twice(jax.jit(jax.checkpoint(f)), x), x), x
    ),
}


def traced(fn, *args):
    return load(jax.make_jaxpr(fn)(*args), inline=())


@pytest.mark.parametrize("scope", SCOPES)
def test_an_operation_is_replaced_wherever_it_is_by_one_that_reads_from_outside(scope):
    program = traced(lambda x, _: SCOPES[scope](jnp.sin, x), X, np.float32(0))

    def rule(op):
        if op.name == "sin":
            return [op.replaced(lambda x, y: [jnp.cos(x) * y], [*op.inputs, program.inputs[1]])]
        return None

    edited = drop_dead_code(rewrite(program, rule))
    assert_close(edited.run(X, np.float32(0.5))[0], SCOPES[scope](lambda x: jnp.cos(x) / 2, X))


@pytest.mark.parametrize("scope", [with_jvp, with_vjp])
def test_an_edited_function_keeps_its_derivative_rule(scope):
    program = traced(lambda x: scope(jnp.square, x), X)
    edited = rewrite(
        program, lambda op: [op.replaced(lambda x: [x * x])] if not op.bodies else None
    )
    assert_close(jax.grad(lambda x: edited.run(x)[0].sum())(X), np.full(3, 7))


def test_a_rule_that_changes_nothing_gives_the_same_program():
    program = traced(lambda x: SCOPES["all of them"](jnp.sin, x), X)
    assert rewrite(program, lambda op: None) is program


def test_an_edit_that_cannot_be_made_is_refused():
    mesh = jax.make_mesh((1,), ("d",))
    program = traced(jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), X)
    with pytest.raises(ValueError, match=r"inside the shard_map at .* cannot be replaced"):
        rewrite(program, lambda op: [op.replaced(list)] if op.name == "sin" else None)


def test_each_step_of_a_scan_gets_its_slice_and_gives_its_value():
    program = traced(lambda x, _: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=3)[0], 1.0, Y)
    (step,) = (step for step in Dataflow(program).steps if step.op.name == "sin")
    operands = [*step.operands, per_step(program.inputs[1], step.scopes)]
    edited = rewrite(program, {step.op: [step.op.replaced(lambda c, y: [c * y], operands)]}.get)
    (products,) = expose(edited, {step.results[0]: "product"}).run(np.float32(2), Y)
    assert products.tolist() == [2, 4, 12]


@pytest.mark.parametrize("scope", SCOPES)
def test_propagation_crosses_every_boundary(scope):
    program = traced(lambda x, y: (SCOPES[scope](jnp.sin, x), jnp.cos(y)), X, Y)
    flow = Dataflow(program)
    (x, y), (sine, cosine) = program.inputs, program.outputs
    assert flow.descendants([x]) & {sine, cosine} == {sine}
    assert flow.ancestors([sine]) & {x, y} == {x}


def test_propagation_goes_round_a_loop_until_nothing_changes():
    program = traced(
        lambda *c: lax.scan(lambda c, _: ((*c[1:], 0 * c[3]), None), c, length=9)[0], *[1.0] * 4
    )
    flow = Dataflow(program)
    assert flow.descendants(program.inputs[2:3]) & {*program.outputs} == {*program.outputs[:3]}
    assert flow.ancestors(program.outputs[1:2]) & {*program.inputs} == {*program.inputs[1:]}
