"""Training on eight devices: the same masks as on one, in the weights' shardings, ungathered."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from tests.training.helper import assert_same_bits

SHAPE = (64, 48)
SPECS = {"data": P(), "rows": P("x"), "columns": P(None, "y"), "both": P("x", "y")}
either_axes = pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(axes):
    return jax.make_mesh((2, 4), ("x", "y"), axis_types=(axes, axes))


def tied(seed, names=SPECS):
    """Few distinct values, so that every cut goes through a run of ties; and sums are exact."""
    rng = np.random.default_rng(seed)
    return {name: {"kernel": np.float32(rng.integers(-4, 5, SHAPE))} for name in names}


def on(mesh, tree):
    return {name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in tree.items()}


MASKS = {f"{name}/kernel": layer["kernel"] > 0 for name, layer in tied(2).items()}
HALF = js.Unstructured(0.5)
METHODS = {
    "fixed": MASKS,
    "unstructured": js.Gradual(HALF, end=2, every=1),
    "global": js.ACDC(js.Rule(HALF, spread="global"), end=2, period=1),
    "n_m": js.STE(js.NM(2, 4), decay=0.25),
    "gradual_n_m": js.Gradual(js.NM(2, 4), end=2, every=1),
    "rigl": js.RigL(MASKS, end=9, every=2),
    "set": js.SET(MASKS, end=9, every=2, key=jax.random.key(0)),
}
PACKED = ("fixed", "gradual_n_m")


def optimizer(name):
    return js.sparsify(optax.sgd(0.5, momentum=0.5), METHODS[name], packed=name in PACKED)


def three_steps(tx, params, grads):
    """Returns the first state, the last params and state, and the step's compiled text."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    first = state = jax.jit(tx.init)(params)
    # A compiled function refuses other shardings, so this also shows that they are stable.
    compiled = jax.jit(step).lower(params, state, grads).compile()
    for _ in range(3):
        params, state = compiled(params, state, grads)
    return first, params, state, compiled.as_text()


@functools.cache
def on_one_device(name):
    return three_steps(optimizer(name), tied(0), tied(1))[1:3]


def assert_placed(state, expected):
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(expected), strict=True)
    for (keys, leaf), sharding in pairs:
        assert leaf.ndim == 0 or leaf.sharding.is_equivalent_to(sharding, leaf.ndim), keys


def assert_like_the_weights(state, mesh):
    def sharding(keys, _):
        (name,) = re.findall("|".join(SPECS), jax.tree_util.keystr(keys)) or ["data"]
        return NamedSharding(mesh, SPECS[name])

    assert_placed(state, jax.tree.map_with_path(sharding, state))


@pytest.mark.slow
@either_axes
@pytest.mark.parametrize("name", METHODS)
def test_methods(name, axes):
    mesh, tx = make_mesh(axes), optimizer(name)
    with jax.set_mesh(mesh) if axes == AxisType.Explicit else contextlib.nullcontext():
        first, params, state, hlo = three_steps(tx, on(mesh, tied(0)), on(mesh, tied(1)))
        assert_placed(state, js.state_shardings(tx, params))
    assert_same_bits((params, state), on_one_device(name))
    assert_like_the_weights((first, params, state), mesh)
    assert not re.search("all-gather|all-to-all|collective-permute", hlo)
    # Nor may a weight be gathered by summing its padded shards.
    for shape in re.findall(r"\[([\d,]+)\]", " ".join(re.findall(r"= (.*) all-reduce\(", hlo))):
        assert np.prod([int(size) for size in shape.split(",")]) < np.prod(SHAPE) // 2


@pytest.mark.mostly_slow(keep_every=3)
@either_axes
@pytest.mark.parametrize("packed", [False, True])
def test_an_eager_init_and_set_masks(axes, packed):
    mesh = make_mesh(axes)
    state = js.sparsify(optax.identity(), MASKS, packed=packed).init(on(mesh, tied(0)))
    assert_like_the_weights(state, mesh)
    flipped = {path: ~mask for path, mask in MASKS.items()}
    state = js.set_masks(state, flipped)
    assert_like_the_weights((state, js.get_masks(state)), mesh)
    assert_same_bits(js.get_masks(state), flipped)
    sparsity = jax.jit(js.mask_metrics)(state.masks if not packed else js.get_masks(state))
    assert sparsity["sparsity"] == pytest.approx(np.mean(list(MASKS.values())))


def test_an_init_with_in_shardings_only():
    mesh = make_mesh(AxisType.Auto)
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    init = jax.jit(optimizer("unstructured").init, in_shardings=(shardings,))
    assert_like_the_weights(init(tied(0)), mesh)


@pytest.mark.slow
@either_axes
def test_a_data_parallel_step_with_patterns_that_gather(axes):
    spec = [
        js.Rule(js.Block(0.5, (8, 3)), "rows"),
        js.Rule(js.Channel(0.5), "columns"),
        js.Rule(HALF, "both", score=js.scores.lamp),
        js.TransposableNM(2, 4),
    ]
    tx = js.sparsify(optax.sgd(0.5), js.Gradual(spec, end=0))

    @jax.jit
    def step(params, batch):
        scale = batch.sum()
        updates, state = tx.update(
            jax.tree.map(lambda w: w * scale, params), tx.init(params), params
        )
        return optax.apply_updates(params, updates), state.masks

    mesh, batch = make_mesh(axes), np.full(8, 0.125, np.float32)
    with jax.set_mesh(mesh):
        sharded = step(on(mesh, tied(0)), jax.device_put(batch, P(("x", "y"))))
    assert_same_bits(sharded, step(tied(0), batch))
    assert_like_the_weights(sharded, mesh)


@pytest.mark.mostly_slow(keep_every=2)
@either_axes
def test_packed_bits_that_do_not_split_evenly(axes):
    mesh, mask = make_mesh(axes), np.eye(8, 6, dtype=bool)
    tx = js.sparsify(optax.sgd(0.5), {"w": mask}, packed=True)
    with jax.set_mesh(mesh):
        params = jax.device_put({"w": np.ones((8, 6), np.float32)}, P("y", "x"))
        shardings = js.state_shardings(tx, params)
        state = jax.jit(tx.init, out_shardings=shardings)(params)
        updates, _ = jax.jit(tx.update)(params, state, params)
    assert shardings.masks["w"].bits.spec == P(None, "x")
    assert updates["w"].sharding.is_equivalent_to(params["w"].sharding, 2)
    np.testing.assert_array_equal(updates["w"], np.where(mask, -0.5, -1))


def test_state_shardings_restore_a_checkpoint_onto_a_mesh(tmp_path):
    mesh, tx = make_mesh(AxisType.Auto), optimizer("n_m")
    _, saved = on_one_device("n_m")
    specs = {name: {"kernel": NamedSharding(mesh, spec)} for name, spec in SPECS.items()}
    target = jax.tree.map(
        lambda leaf, sharding: leaf.update(sharding=sharding),
        jax.eval_shape(tx.init, tied(0)),
        js.state_shardings(tx, tied(0), specs),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
    assert_same_bits(restored, saved)
    assert_like_the_weights(restored, mesh)


def test_state_shardings_through_wrappers_and_with_a_history_axis():
    mesh = make_mesh(AxisType.Auto)
    tx = optax.MultiSteps(optax.masked(js.sparsify(optax.lbfgs(), MASKS), js.select("both")), 2)
    shardings = js.state_shardings(tx, on(mesh, tied(0)))
    sparse = shardings.inner_opt_state.inner_state
    assert sparse.masks["both/kernel"].spec == P("x", "y")
    assert shardings.acc_grads["rows"]["kernel"].spec == P("x")
    assert sparse.inner_state[0].diff_params_memory["both"]["kernel"].spec == P(None, "x", "y")
    assert sparse.sparse_step.spec == P()


def test_state_shardings_of_one_value_for_each_row():
    tx = js.embedding.adagrad(0.1, masks=MASKS, row_wise=True)
    shardings = js.state_shardings(tx, on(make_mesh(AxisType.Auto), tied(0)))
    assert shardings.accumulators["both"]["kernel"].spec == P("x", None)
    assert shardings.masks["rows/kernel"].bits.spec == P("x")


def test_state_shardings_of_params_that_are_on_no_mesh():
    with pytest.raises(ValueError, match=r"NamedSharding.*'both/kernel'.*device_put"):
        js.state_shardings(optimizer("fixed"), tied(0))


@pytest.mark.mostly_slow(keep_every=2)
@either_axes
def test_seventy_billion_parameters_lower(axes):
    mesh = make_mesh(axes)

    def kernel(*shape):
        sharding = NamedSharding(mesh, P("x", "y"))
        return {"kernel": jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)}

    # As many weights as the blocks of Llama 2 70B have, in fewer leaves, to be quick.
    params = [{"up": kernel(32768, 131072), "down": kernel(131072, 32768)} for _ in range(8)]
    params.append(kernel(32768, 65536))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) > 70e9
    tx = js.sparsify(optax.adamw(0.1), js.Gradual(js.Rule(HALF, spread="global"), end=1000))
    with jax.set_mesh(mesh):
        shardings = js.state_shardings(tx, params)
        state = jax.tree.map(
            lambda leaf, sharding: leaf.update(sharding=sharding),
            jax.eval_shape(tx.init, params),
            shardings,
        )
        text = jax.jit(tx.update).lower(params, state, params).as_text()
    assert "32768x131072xi1" in text
    assert len(text) < 2e6


BOXED = {
    "STE": lambda inner: js.sparsify(inner, js.STE(js.NM(2, 4)), boxed=True),
    "prior": lambda inner: js.sparsify(
        inner, js.ACDC(HALF, end=0, period=1, prior={"kernel": np.ones(SHAPE, bool)}), boxed=True
    ),
    "packed": lambda inner: js.sparsify(inner, js.STE(js.NM(2, 4)), packed=True, boxed=True),
    "link": lambda inner: optax.chain(
        inner, js.mask_updates({"kernel": np.indices(SHAPE)[0] % 2 == 0}, boxed=True)
    ),
}


def assert_split_in_both(tree, mesh):
    matrices = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim == 2]
    assert len(matrices) >= 2
    for leaf in matrices:
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, P("x", "y")), 2)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("name", BOXED)
def test_linens_recipe_splits_a_boxed_state(name):
    mesh, tx = make_mesh(AxisType.Auto), BOXED[name](optax.sgd(0.5, momentum=0.5))
    model = nn.Dense(48, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("x", "y")))

    def create():
        params = model.init(jax.random.key(0), jnp.ones((1, 64)))["params"]
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    with jax.set_mesh(mesh):
        shardings = nn.get_sharding(jax.eval_shape(create), mesh)
        state = jax.jit(create, out_shardings=shardings)()
        assert_split_in_both(state.opt_state, mesh)
        assert_placed(state.opt_state, js.state_shardings(tx, state.params))
        step = jax.jit(lambda s: s.apply_gradients(grads=s.params), out_shardings=shardings)
        state = step(state)
        mask = js.get_masks(state)["kernel"]
        flipped = js.set_masks(state, {"kernel": ~mask})
    assert mask.sum() == mask.size // 2
    np.testing.assert_array_equal(state.params["kernel"].value != 0, mask)
    assert jax.tree.structure(flipped) == jax.tree.structure(state)
    np.testing.assert_array_equal(js.get_masks(flipped)["kernel"], ~mask)


def test_nnxs_recipe_splits_a_boxed_state():
    mesh, tx = make_mesh(AxisType.Auto), BOXED["STE"](optax.sgd(0.5, momentum=0.5))
    initializer = nnx.with_partitioning(nnx.initializers.normal(), ("x", "y"))
    with jax.set_mesh(mesh):
        model = nnx.Linear(*SHAPE, kernel_init=initializer, rngs=nnx.Rngs(0))
        trainer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        specs = jax.tree.leaves(nnx.get_partition_spec(nnx.state(trainer)))
        nnx.jit(lambda model, trainer: trainer.update(model, nnx.state(model)))(model, trainer)
    assert specs.count(P("x", "y")) == 3  # The mask, the dense weight and the momentum.
    assert_split_in_both(nnx.state(trainer), mesh)
    np.testing.assert_array_equal(model.kernel[...] != 0, js.get_masks(trainer)["kernel"])


@pytest.mark.mostly_slow(keep_every=2)
@either_axes
def test_a_prior_in_memory_and_a_score_that_reads_gradients(axes):
    rule, mesh = js.Rule(js.NM(1, 4), score=js.scores.taylor), make_mesh(axes)
    prior = {"both/kernel": MASKS["both/kernel"]}
    tx = js.sparsify(optax.sgd(0.5), js.STE(rule, decay=0.25, prior=prior))
    params, grads = tied(0, ["both", "rows"]), tied(1, ["both", "rows"])
    with jax.set_mesh(mesh):
        first, *sharded, _ = three_steps(tx, on(mesh, params), on(mesh, grads))
        assert_placed(first, js.state_shardings(tx, sharded[0]))
    assert_like_the_weights((first, sharded), mesh)
    assert_same_bits(tuple(sharded), three_steps(tx, params, grads)[1:3])


@pytest.mark.mostly_slow(keep_every=2)
@either_axes
def test_gradual_counts_a_sharded_prior(axes):
    mesh = make_mesh(axes)
    with jax.set_mesh(mesh):
        params = on(mesh, tied(0, ["both"]))
        prior = {"both/kernel": jax.device_put(np.indices(SHAPE)[0] % 2 == 0, P("x", "y"))}
        method = js.Gradual(js.Unstructured(0.75), end=2, every=1, prior=prior)
        tx = js.sparsify(optax.identity(), method)
        state = tx.init(params)._replace(sparse_step=jnp.int32(1))
        mask = jax.jit(tx.update)(params, state, params)[1].masks["both/kernel"]
    assert np.mean(np.asarray(mask)) == 0.25 + 0.25 / 8
