import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import jaxsparse as js
from tests.storage.helpers import assert_same, sharded

W = np.arange(16, dtype=np.float32).reshape(8, 2)
TABLE = "StructuredToParameterName@@"

TREES = {
    "dict": lambda seed: {"a": [jnp.asarray(W + seed), (W[0] + seed, None)]},
    "boxes": lambda seed: FrozenDict(k=nn.Partitioned(jnp.asarray(W + seed), ("x", None))),
    "nnx": lambda seed: nnx.Sequential(
        nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
    ),
    "equinox": lambda seed: eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)),
    "keys": lambda seed: {"key": jax.random.key(seed, impl="rbg")},
}


@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize("build", TREES.values(), ids=TREES)
def test_round_trip(build, to_host):
    source, like = build(1), build(2)
    flat = jax.device_get(js.state_dict(source)) if to_host else js.state_dict(source)
    loaded = js.load_state_dict(like, flat)
    assert jax.tree.structure(loaded) == jax.tree.structure(like)
    for found, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(source), strict=True):
        assert type(found) is type(expected)
        assert np.all(found == expected)
    assert_same(js.state_dict(like), js.state_dict(build(2)))


def test_names_are_paths_and_arrays_are_not_copied():
    flat = js.state_dict({"a": [{"w": W}], "act": jax.nn.relu, "note": "text"})
    assert list(flat) == ["a/0/w"]
    assert flat["a/0/w"] is W


def test_tied_weights_stay_tied():
    model = nnx.Sequential(*(nnx.Linear(8, 2, use_bias=False, rngs=nnx.Rngs(0)) for _ in "ab"))
    model.layers[1].kernel = model.layers[0].kernel
    loaded = js.load_state_dict(model, {"layers/0/kernel": W})
    assert loaded.layers[1].kernel is loaded.layers[0].kernel
    assert np.array_equal(loaded.layers[1].kernel[...], W)


def test_python_numbers_are_restored_but_need_no_entry():
    state = TrainState.create(apply_fn=None, params={"w": W}, tx=optax.sgd(0.1))
    step = js.load_state_dict(state, js.state_dict(state.replace(step=jnp.int32(5)))).step
    assert (type(step), step) == (int, 5)
    assert js.load_state_dict(state, {"params/w": W}).step == 0
    traced = jax.eval_shape(lambda: state)
    step = js.load_state_dict(traced, js.state_dict(state.replace(step=7))).step
    assert (step.dtype, step) == (np.int32, 7)
    with pytest.raises(js.StateDictError, match="step is float32"):
        js.load_state_dict(traced, js.state_dict(state.replace(step=np.float32(7))))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "source", [np.asarray, jnp.asarray, lambda w: jax.device_put(w, sharded("y"))]
)
def test_values_take_the_targets_sharding(source, explicit):
    sharding = sharded("x", "y", explicit=explicit)
    like = {
        "real": jax.device_put(np.zeros_like(W), sharding),
        "abstract": jax.ShapeDtypeStruct(W.shape, jnp.bfloat16, sharding=sharding),
    }
    loaded = js.load_state_dict(like, dict.fromkeys(like, source(W)), cast=True)
    assert_same(loaded, {"real": W, "abstract": W.astype("bfloat16")})
    assert loaded["real"].sharding == loaded["abstract"].sharding == sharding


def test_the_result_does_not_share_numpy_memory():
    values = np.ones((64, 64), np.float32)
    like = {"jax": jnp.zeros((64, 64)), "numpy": np.zeros_like(values)}
    loaded = jax.block_until_ready(js.load_state_dict(like, dict.fromkeys(like, values)))
    values[...] = 2
    assert_same(loaded, dict.fromkeys(like, np.ones_like(values)))


def test_under_jit():
    load = jax.jit(lambda like, flat: js.load_state_dict(like, flat, cast=True))
    assert_same(load({"w": W.astype("f2") * 0}, {"w": W}), {"w": W.astype("f2")})


def test_every_fault_is_reported_together():
    like = dict.fromkeys(["lost", "shape", "dtype", "both", "fine"], W)
    flat = {"spare": W, "shape": W.T, "dtype": W.astype("f8"), "both": np.int8([1]), "fine": W}
    with pytest.raises(js.StateDictError) as caught:
        js.load_state_dict(like, flat)
    error = caught.value
    assert (error.missing, error.unexpected) == (["lost"], ["spare"])
    assert error.wrong_shape == {"shape": ((2, 8), (8, 2)), "both": ((1,), (8, 2))}
    assert error.wrong_dtype == {"dtype": ("float64", "float32"), "both": ("int8", "float32")}
    for part in ("lost", "spare", "shape is (2, 8), not (8, 2)", "dtype is float64, not float32"):
        assert part in str(error)


def test_without_strict(caplog):
    like = {"kept": W, "w": W * 0}
    assert_same(js.load_state_dict(like, {"w": W, "spare": W}, strict=False), {"kept": W, "w": W})
    assert "Not loaded: kept. Not used: spare." in caplog.text
    for flat in ({"w": W.T}, {"w": W.astype("f2")}, {"nothing/matches": W}):
        with pytest.raises(js.StateDictError):
            js.load_state_dict(like, flat, strict=False)


class TestNames:
    def test_rename_both_ways(self):
        tree = {"a": W, "b": W + 1, "c": W + 2}
        for rename, names in [({"a": "b", "b": "a"}, "bac"), (str.upper, "ABC")]:
            flat = js.state_dict(tree, rename=rename)
            assert_same(flat, dict(zip(names, tree.values(), strict=True)))
            assert_same(js.load_state_dict(tree, flat, rename=rename), tree)

    def test_bad_renames(self):
        with pytest.raises(ValueError, match=r"no 'fc\.w'.*'dense/kernel'"):
            js.load_state_dict(
                {"dense": {"kernel": W}}, {"fc.w": W}, rename={"fc.w": "dense/kernel"}
            )
        with pytest.raises(ValueError, match="another path"):
            js.state_dict({"a": W, "b": W}, rename={"a": "b"})

    def test_dots_stand_for_slashes(self):
        assert_same(js.load_state_dict({"fc": {"w": W * 0}}, {"fc.w": W})["fc"], {"w": W})

    @pytest.mark.parametrize("wrap", [dict, np.asarray])
    @pytest.mark.parametrize("stored", ["fc.weight", "linear_0.w_0"])
    @pytest.mark.parametrize("asked", ["fc.weight", "linear_0.w_0"])
    def test_paddles_table(self, wrap, stored, asked):
        flat = {stored: W, TABLE: wrap({"fc.weight": "linear_0.w_0"})}
        assert_same(js.load_state_dict({asked: W * 0}, flat), {asked: W})
        assert_same(js.load_state_dict({"k": W * 0}, flat, rename={"k": asked}), {"k": W})
        assert TABLE in flat

    def test_paddles_tied_weights_are_one_parameter(self):
        flat = {"embed.weight": W, "head.weight": W}
        flat[TABLE] = dict.fromkeys(flat, "embedding_0.w_0")
        assert_same(js.load_state_dict({"embed.weight": W * 0}, flat), {"embed.weight": W})

    def test_what_is_not_a_state_dict(self):
        with pytest.raises(TypeError, match=r"'w' is not an array.*js\.state_dict"):
            js.load_state_dict({"w": W}, {"w": {"kernel": W}})
        with pytest.raises(TypeError, match="'w' is not an array"):
            js.load_state_dict({"w": W}, {"w": ("linear_0.w_0", W)})
        with pytest.raises(ValueError, match="must map names to names"):
            js.load_state_dict({"w": W}, {"w": W, TABLE: W})


class TestCasts:
    @pytest.mark.parametrize(
        ("name", "dtype"),
        [
            ("BFloat16", jnp.bfloat16),
            ("BF16", jnp.bfloat16),
            ("FLOAT16", jnp.float16),
            ("paddle.Float64", np.float64),
            ("Float8_E4M3FN", jnp.float8_e4m3fn),
            ("float8_E5M2", jnp.float8_e5m2),
            (jnp.float16, jnp.float16),
        ],
    )
    def test_a_named_dtype_casts_only_floats(self, name, dtype):
        tree = {"w": jnp.asarray(W), "count": jnp.int32(300)}
        expected = {"w": W.astype(dtype), "count": np.int32(300)}
        assert_same(js.state_dict(tree, dtype=name), expected)
        assert_same(js.load_state_dict(tree, jax.device_get(tree), dtype=name), expected)

    @pytest.mark.parametrize(
        ("name", "message"),
        [
            ("float8", "float8_e4m3fn, .*float8_e5m2"),
            ("real", "bfloat16"),
            ("INT8", "cannot be int8"),
        ],
    )
    def test_bad_names(self, name, message):
        with pytest.raises(ValueError, match=message):
            js.state_dict({"w": W}, dtype=name)

    @pytest.mark.parametrize(
        ("value", "dtype"),
        [
            (np.float32(1e6), "float16"),
            (jnp.float32(500), "float8_e4m3fn"),
            (np.float32(-np.inf), "float8_e4m3fn"),
            (np.float32(8), "float4_e2m1fn"),
            (np.float32(np.nan), "float4_e2m1fn"),
            (np.uint16(0x3F80), "bfloat16"),  # Paddle's 1.0.
            (np.int64(2**40), "int32"),
            (np.int32(-1), "uint32"),
            (np.float32(0.5), "int32"),
            (np.complex64(1j), "float32"),
        ],
    )
    def test_no_cast_ruins_a_value(self, value, dtype):
        with pytest.raises(ValueError, match=f"'w' .*{dtype}"):
            js.load_state_dict({"w": np.zeros((), dtype)}, {"w": value}, cast=True)

    @pytest.mark.parametrize(
        ("values", "dtype", "expected"),
        [
            ([-np.inf, np.nan, 1 + 2**-9], "bfloat16", [-np.inf, np.nan, 1]),
            ([6.4, -0.6], "float4_e2m1fn", [6, -0.5]),
        ],
    )
    def test_rounding_is_allowed(self, values, dtype, expected):
        found = js.state_dict({"w": np.float32(values)}, dtype=dtype)["w"]
        np.testing.assert_array_equal(found.astype("f4"), expected)

    def test_bfloat16_from_an_npz_file(self, tmp_path):
        tree = {"w": W.astype("bfloat16")}
        np.savez(tmp_path / "w.npz", **js.state_dict(tree))
        with np.load(tmp_path / "w.npz") as flat:
            assert_same(js.load_state_dict(tree, flat), tree)
