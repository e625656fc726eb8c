import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsparse as js
from jaxsparse.storage.checkpoints import write_checkpoint
from jaxsparse.storage.manifest import VERSIONS
from jaxsparse.storage.streams import in_memory
from tests.structured.helper import assert_close, drop, normal, randomized, weights

FORMATS = Path(__file__).parents[1] / "data" / "formats"
X = normal(2, 3)
# Two scanned layers that lose different units, and a head with one pruned entry and row.
PARAMS = {
    "up": np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 16 - 0.5,
    "down": np.arange(24, dtype=np.float32).reshape(2, 4, 3) / -32,
    "head": np.arange(1, 7, dtype=np.float32).reshape(3, 2),
}
MASKS = {
    "down": np.array([[1, 0, 1, 0], [0, 1, 0, 1]], bool)[..., None].repeat(3, 2),
    "head": np.array([[1, 0], [0, 0], [1, 1]], bool),
}


def model(p, x, middle=jnp.cos):
    layer = lambda x, own: (x + middle(x @ own[0]) @ own[1], None)  # noqa: E731
    return jax.lax.scan(layer, x, (p["up"], p["down"]))[0] @ p["head"]


@pytest.fixture
def file(tmp_path):
    js.save_shrunk(tmp_path / "small.safetensors", *js.shrink(model, PARAMS, MASKS, X))
    return tmp_path / "small.safetensors"


@pytest.mark.parametrize("version", range(1, VERSIONS["shrunk"] + 1))
def test_released_files_rebuild_the_model_from_shapes(version):
    path = FORMATS / f"shrunk-v{version}.safetensors"
    small_fn, small = js.load_shrunk(path, model, jax.eval_shape(lambda: PARAMS), X[:1])
    assert_close(small_fn(small, X), model(js.apply_masks(PARAMS, MASKS), X))
    assert [k.tolist() for k in small_fn.kept["up"]] == [[0, 1], [0, 1, 2], [[0, 2], [1, 3]]]
    assert small_fn.masks["head"].tolist() == [[True, False], [True, True]]
    assert "28 of 54 parameters remain" in str(small_fn.report)
    assert_close(small_fn.cut(PARAMS), small, 0)


def test_the_writer_has_not_drifted_within_a_version(file):
    released = FORMATS / f"shrunk-v{VERSIONS['shrunk']}.safetensors"
    assert file.read_bytes() == released.read_bytes()


def test_the_cuts_are_as_specified(file):
    with safetensors.safe_open(file, "numpy") as opened:
        cuts = json.loads(opened.metadata()["jaxsparse.manifest"])["cuts"]
    assert cuts["head"] == {"shape": [3, 2], "kept": ["05", None], "zeros": ["02", None]}
    assert cuts["up"] == {
        "shape": [2, 3, 4],
        "kept": [None, None, "03"],
        "order": [None, None, [[[0, 2, 1, 3]], [[1, 3, 0, 2]]]],
    }


def test_an_nnx_model_is_pruned_to_2_4_and_travels_with_its_masks(tmp_path):
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)
        return nnx.Sequential(layers[0], nnx.relu, layers[1])

    fn, like, x = lambda m, x: m(x), nnx.eval_shape(make), normal(3, 4)
    full = randomized(like)
    small_fn, small = js.shrink(fn, full, js.channel_masks(fn, full, x, sparsity=0.5), x)
    small, masks = js.prune(small, js.NM(2, 4), registry=js.trace_registry(small_fn, small, x))
    js.save_shrunk(tmp_path / "small", small_fn, small, masks=masks)
    loaded_fn, loaded = js.load_shrunk(tmp_path / "small", fn, like, x)
    assert_close(loaded_fn(loaded, x), small(x))
    assert_close(loaded_fn.masks, masks, 0)
    assert (np.reshape(loaded.layers[2].kernel[...] != 0, (2, 4, 2)).sum(1) == 2).all()

    leaves, structure = jax.tree.flatten(loaded)
    serve = jax.jit(lambda leaves, x: loaded_fn(structure.unflatten(leaves), x))
    program = jax.export.export(serve)(leaves, x).serialize()
    assert_close(jax.export.deserialize(program).call(leaves, x), small(x))


def test_small_params_are_sharded_as_like_is(tmp_path):
    fn, params = lambda p, x: jnp.cos(x @ p["a"]) @ p["b"], weights(a=(3, 8), b=(8, 2))
    js.save_shrunk(tmp_path / "f", *js.shrink(fn, params, {"b": drop(params["b"], 0, [0, 5])}, X))
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,))
    columns = NamedSharding(mesh, PartitionSpec(None, "model"))
    like = {
        k: jax.ShapeDtypeStruct(v.shape, jnp.bfloat16, sharding=columns) for k, v in params.items()
    }
    with pytest.raises(js.StateDictError, match="cast=True"):
        js.load_shrunk(tmp_path / "f", fn, like, X)
    small = js.load_shrunk(tmp_path / "f", fn, like, X, cast=True)[1]
    assert (small["a"].shape, small["a"].sharding) == ((3, 6), columns)


@pytest.mark.parametrize(
    ("fn", "like", "message"),
    [
        (model, {**PARAMS, "head": normal(3, 5)}, r"head: \(3, 2\) there, \(3, 5\) in `like`"),
        (model, {**PARAMS, "extra": X}, r"extra: absent there"),
        (lambda p, x: model(p, x, jax.nn.softmax), PARAMS, "does not fit fn.*'up'.*mixes"),
        (lambda p, x: model(p, x, lambda h: h + jnp.arange(4)), PARAMS, "not fit fn.*reordered"),
    ],
)
def test_a_file_that_does_not_fit_names_the_place(file, fn, like, message):
    with pytest.raises(ValueError, match=message):
        js.load_shrunk(file, fn, like, X)


@pytest.mark.parametrize(
    "cut",
    [
        {"kept": ["0101"]},
        {"kept": ["00"]},
        {"kept": []},
        {"kept": [None], "zeros": [7]},
        {"kept": [None], "order": [[0, 0]]},
        {"kept": [None], "order": [[[0, 1], [1, 0]]]},
    ],
)
def test_impossible_cuts_are_corruption(tmp_path, cut):
    content, params = {"cuts": {"w": {"shape": [2], **cut}}}, {"w": normal(2)}
    tensors = {"w": in_memory("w", params["w"])}
    write_checkpoint(tmp_path / "f", tensors, {}, format_="shrunk", content=content)
    with pytest.raises(js.FileFormatError, match="corrupted: the cut of 'w'"):
        js.load_shrunk(tmp_path / "f", lambda p: p["w"], params)


def test_each_kind_of_file_points_to_its_reader(file):
    with pytest.raises(js.FileFormatError, match=r"a shrunk model.*js\.load_shrunk"):
        js.load(file)
    with pytest.raises(js.FileFormatError, match=r"checkpoint, not a shrunk model.*js\.load`"):
        js.load_shrunk(FORMATS / "checkpoint-v1.safetensors", model, PARAMS, X)


def test_a_refused_save_leaves_the_old_file(file):
    small_fn, small = js.shrink(model, PARAMS, MASKS, X)
    before = file.read_bytes()
    with pytest.raises(ValueError, match="original model"):
        js.save_shrunk(file, small_fn, PARAMS)
    with pytest.raises(TypeError, match="before you jit"):
        js.save_shrunk(file, jax.jit(small_fn), small)
    with pytest.raises(ValueError, match="non-zero weight"):
        js.save_shrunk(file, small_fn, {**small, "head": np.ones((2, 2), np.float32)})
    assert file.read_bytes() == before


def test_a_loaded_model_is_pruned_to_2_4_and_accelerated(tmp_path):
    fn, params = lambda p, x: jnp.cos(x @ p["a"]) @ p["b"], weights(a=(4, 16), b=(16, 4))
    x = normal(3, 4)
    masks = js.channel_masks(fn, params, x, sparsity=0.4, multiple_of=4)
    js.save_shrunk(tmp_path / "f", *js.shrink(fn, params, masks, x))
    small_fn, small = js.load_shrunk(tmp_path / "f", fn, params, x)
    small, masks = js.prune(small, js.NM(2, 4), registry=js.trace_registry(small_fn, small, x))
    options = {"only_if_faster": False, "implementation": "xla"}
    fast_fn, fast = js.accelerate(small_fn, small, masks, x, **options)
    assert [(w.shape, w.density) for w in fast.values()] == [((4, 12), 0.5), ((12, 4), 0.5)]
    assert_close(fast_fn(fast, x[:2]), np.cos(x[:2] @ small["a"]) @ small["b"])
