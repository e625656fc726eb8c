import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jaxsparse.core.nnx_state import with_updates
from jaxsparse.ir.fingerprint import fingerprint
from jaxsparse.ir.load import ALL_BUT_REMAT, ALL_CALLS
from jaxsparse.ir.model import analyse
from jaxsparse.ir.residual import Reachability
from jaxsparse.ir.weight_entries import NotAMatrix


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matrices_of(fn, w, *args):
    (layer,) = analyse(lambda p, *args: fn(p["w"], *args), {"w": w}, *args).linear_layers

    return layer.matrices(layer.axes)


@pytest.mark.parametrize(
    "operand",
    [
        lambda w: w[1].reshape(4, 6),
        lambda w: w[0, ::-1, 1, 1:],
        lambda w: jnp.concatenate([w[1, :, 0], w[0, :, 1]], 1),
        lambda w: jnp.pad(w[0].swapaxes(1, 2).reshape(4, 6), 1),
    ],
)
def test_matrices_name_the_entries_that_the_matmul_reads(operand):
    w = normal(2, 4, 2, 3)
    expected = operand(w)

    def fn(p, x):
        return x @ operand(p["w"])

    (layer,) = analyse(fn, {"w": w}, normal(5, len(expected))).linear_layers
    axes = layer.axes._replace(stack=(0,), inputs=(1,), outputs=(2, 3))
    (slices,), (rows,), (columns,), choice = layer.matrices(axes)
    entries = w.reshape(2, 4, 6)[slices, rows[:, None], columns]
    is_own = (rows[:, None] >= 0) & (columns >= 0)
    np.testing.assert_array_equal(np.where(is_own, entries, 0), expected)
    assert choice is None


def test_each_step_of_a_scan_has_its_slice():
    def fn(w, x):
        return lax.scan(lambda h, each: (h @ each.T, None), x, w[::-1])[0]

    found = matrices_of(fn, normal(3, 2, 2), normal(5, 2))
    assert found.slices.tolist() == [[[2, 2]], [[1, 1]], [[0, 0]]]
    assert found.rows.tolist() == found.columns.tolist() == [[[0, 1]]]


def test_a_layer_that_a_loop_counter_picks_is_a_choice():
    def fn(w, x):
        return lax.fori_loop(0, 2, lambda i, h: h @ w[1:][i], x)

    found = matrices_of(fn, normal(3, 2, 2), normal(5, 2))
    assert found.choice.is_scalar
    assert found.choice.slices.tolist() == [1, 2]
    assert not found.slices.any()


def test_experts_that_tokens_pick_are_a_choice():
    def fn(w, x, ids):
        return jnp.einsum("ti,tio->to", x, w[ids])

    found = matrices_of(fn, normal(4, 2, 2), normal(3, 2), np.arange(3))
    assert not found.choice.is_scalar
    assert found.slices.tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_grouped_convolution_has_a_matrix_for_each_group():
    def fn(w, x):
        return lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=2)

    found = matrices_of(fn, normal(4, 3, 1), normal(1, 6, 5))
    assert found.rows.tolist() == [[0, 1, 2]] * 2
    assert found.columns.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("operand", "why"),
    [
        (lambda w, i: w[0] * np.tri(2, dtype="f"), "entry by entry"),
        (lambda w, i: jnp.concatenate([w[jnp.ones(2).argmax()], w[0]], 1), "meets a fixed one"),
        (lambda w, i: lax.cond(i > 0, lambda: w[0], lambda: w[1]), "chooses between"),
    ],
)
def test_what_is_no_part_of_the_weight_is_refused(operand, why):
    def fn(w, x, i):
        return x @ operand(w, i)

    with pytest.raises(NotAMatrix, match=why):
        matrices_of(fn, normal(3, 2, 2), normal(5, 2), np.int32(0))


BLOCK = {"up": normal(4, 6, seed=1), "down": normal(6, 4, seed=2), "bias": normal(4, seed=3)}
X = normal(3, 5, 4)


def block(join):
    return lambda p, x: join(x, jnp.tanh(x @ p["up"]) @ p["down"] + p["bias"])


@pytest.mark.parametrize(
    ("join", "scale"),
    [
        (lambda x, y: x + y, 1),
        (lambda x, y: y + x, 1),
        (lambda x, y: x + 0.5 * y, 0.5),
        (lambda x, y: x - y / jnp.sqrt(16.0), -0.25),
        (lambda x, y: 2 * x + -y, -1),
        (lambda x, y: y - x, -1),
        (lambda x, y: x + (3 * y.reshape(15, 4).T).T.reshape(x.shape), 3),
    ],
)
def test_a_branch_is_found_however_it_is_scaled(join, scale):
    (branch,) = analyse(block(join), BLOCK, X).residual_branches
    assert branch.layer.path == "down"
    assert branch.projection == (scale, (0, 1), (2,))


@pytest.mark.parametrize(
    "join",
    [
        lambda x, y: x + jax.nn.standardize(y),
        lambda x, y: x + y * np.arange(4.0, dtype="f"),
        lambda x, y: x + 0 * y,
        lambda x, y: (x + y) * y,
        lambda x, y: (x + y, y),
    ],
)
def test_a_branch_whose_layer_does_not_go_straight_to_the_sum_has_no_projection(join):
    (branch,) = analyse(block(join), BLOCK, X).residual_branches
    assert (branch.layer.path, branch.projection, branch.lost_at) == ("down", None, None)


def test_sums_within_one_layer_are_no_branches():
    assert not analyse(block(lambda x, y: jax.nn.gelu(y) + y[::-1]), BLOCK, X).residual_branches


def test_branches_are_found_in_scans_and_remats():
    step = jax.checkpoint(block(lambda x, y: x + 0.5 * y))

    def fn(p, x):
        return lax.scan(lambda h, own: (step(own, h), None), x, p)[0]

    stack = jax.tree.map(lambda leaf: np.stack([leaf] * 2), BLOCK)
    (branch,) = analyse(fn, stack, X, inline=ALL_BUT_REMAT).residual_branches
    assert [scope.name for scope in branch.step.scopes] == ["scan", "remat2"]
    assert branch.projection.scale == 0.5


def test_without_a_branch_its_layers_are_of_no_use():
    model = analyse(block(lambda x, y: x + 0.5 * y), BLOCK, X)
    (branch,) = model.residual_branches
    reachability = Reachability(model.flow, model.args)
    assert reachability.in_use_without({branch.output}) == {*model.args, branch.result}
    assert reachability.in_use_without({branch.result}) is None


def test_a_scale_is_known_inside_a_loop_and_a_shard_map():
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))

    def fn(p, x):
        scale = lax.rsqrt(4.0)
        step = block(lambda x, y: x + y * scale / jnp.sqrt(16.0))
        looped = lax.scan(lambda h, _: (step(p, h), None), x, length=2)[0]
        step = block(lambda x, y: x + y / jnp.sqrt(16.0))
        spec = jax.P("d")
        return jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), spec), out_specs=spec)(p, looped)

    branches = analyse(fn, BLOCK, X).residual_branches
    assert [branch.projection.scale for branch in branches] == [0.125, 0.25]


def test_updates_can_be_left_out_of_a_trace():
    def fn(norm, x):
        return {"y": norm(x)}

    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    later = analyse(with_updates(fn), norm, X).without_updates()
    fresh = analyse(fn, norm, X)
    assert fingerprint(later.program) == fingerprint(fresh.program)
    assert later.traced.result == fresh.traced.result


def test_inlining_later_gives_the_program_of_a_fresh_trace():
    def fn(p, x):
        jax.debug.print("{}", x.sum())
        step = jax.checkpoint(block(lambda x, y: jax.nn.relu(x + y)))
        return step(p, lax.scan(lambda h, _: (step(p, h), None), x, length=2)[0])

    later = analyse(fn, BLOCK, X, inline=ALL_BUT_REMAT, keep_effects=True).inlined(ALL_CALLS)
    fresh = analyse(fn, BLOCK, X, inline=ALL_CALLS)
    assert fingerprint(later.program) == fingerprint(fresh.program)
    assert [op.place for op in later.program.walk()] == [op.place for op in fresh.program.walk()]
    assert later.inlined(ALL_CALLS) is later
