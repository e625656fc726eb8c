import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx

import jaxsparse as js
from jaxsparse.masks.packing import pack
from jaxsparse.storage.containers.safetensors_file import CODES
from tests.storage.helpers import (
    assert_same,
    random_mask,
    read_by_specification,
    sharded,
    split_safetensors,
)

FLOATS = [
    *("bfloat16", "float16", "float32", "float64"),
    *(name for name in dir(jnp) if name.startswith(("float4_", "float6_", "float8_"))),
]


def pruned(shape, dtype="float32", seed=0):
    mask = random_mask(shape, seed)
    return np.where(mask, np.random.default_rng(seed).normal(size=shape), 0).astype(dtype), mask


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64", "complex128", "int8", "int4", "int64"])
def test_every_bit_pattern_comes_back(file, small_pieces, dtype):
    mask, dtype = random_mask((33, 31)), np.dtype(dtype)
    raw = np.random.default_rng(1).integers(0, 256, (33, 31, dtype.itemsize), np.uint8)
    if dtype.name.startswith(("float4", "float6_", "int4")):
        raw &= 0xF
    params = {"dense": raw.view(dtype)[..., 0], "w": (raw * mask[..., None]).view(dtype)[..., 0]}
    js.save(file, params, {"w": mask})
    loaded, masks = js.load(file, like=params)
    assert_same(loaded, params)
    assert_same(masks, {"w": mask})
    assert_same(read_by_specification(file)[0], params)
    with safetensors.safe_open(file, "numpy") as opened:
        assert {"dense", "w"} < set(opened.keys())


def test_files_stay_readable_when_safetensors_learns_a_dtype(file, monkeypatch):
    weight, mask = pruned((4, 4), "float8_e3m4")
    js.save(file, {"w": weight}, {"w": mask})
    monkeypatch.setitem(CODES, weight.dtype, "F8_E3M4")
    assert_same(js.load(file)[0], {"w": weight})


@pytest.mark.skipif(np.longdouble().itemsize != 16, reason="no float128 here")
def test_a_dtype_that_differs_between_processors_is_refused(file):
    with pytest.raises(ValueError, match="float128, which cannot be saved"):
        js.save(file, {"w": np.ones(2, np.longdouble)}, {})


def test_without_like_no_dtype_is_narrowed(file):
    params = {dtype: pruned((4, 4), dtype)[0] for dtype in ("bfloat16", "float8_e5m2", "float64")}
    js.save(file, params, dict.fromkeys(params, random_mask((4, 4))))
    loaded, _ = js.load(file)
    assert_same(loaded, params)
    assert isinstance(loaded["bfloat16"], jax.Array)


def test_a_kept_zero_stays_kept_and_a_pruned_negative_zero_is_zero(file):
    mask = np.array([True, True, False, False])
    js.save(file, {"w": np.float32([0.0, -0.0, -0.0, 0.0])}, {"w": mask})
    params, masks = js.load(file)
    assert_same(params, {"w": np.float32([0.0, -0.0, 0.0, 0.0])})
    assert_same(masks, {"w": mask})


def test_the_payload_of_bfloat16_at_2_4(file):
    mask = np.tile([True, False, False, True], (64, 16))
    js.save(file, {"w": mask.astype("bfloat16")}, {"w": mask})
    assert len(split_safetensors(file)[1]) == 4608


@pytest.mark.parametrize(
    ("dtype", "kept", "limit"), [("bfloat16", 0.5, 0.57), ("float32", 0.1, 0.14)]
)
@pytest.mark.parametrize("shape", [(256, 256), (128, 128, 3, 3), (512, 256, 1, 1)])
def test_the_whole_file_is_small(file, dtype, kept, limit, shape):
    mask = np.arange(np.prod(shape)).reshape(shape) < kept * np.prod(shape)
    params = {"params": {"Dense_0": {"kernel": mask.astype(dtype)}}}
    js.save(file, params, {"params/Dense_0/kernel": mask})
    assert file.stat().st_size <= limit * mask.astype(dtype).nbytes


def test_the_safetensors_package_reads_aligned_tensors(file):
    params = {
        dtype: pruned((3, 5), dtype)[0] for dtype in ("int8", "float16", "float64", "float32")
    }
    js.save(file, params, dict.fromkeys(params, random_mask((3, 5))))
    opened, (header, payload) = safetensors.numpy.load_file(file), split_safetensors(file)
    for name, weight in params.items():
        assert_same({0: opened[name]}, {0: weight[random_mask((3, 5))]})
        start = file.stat().st_size - len(payload) + header[name]["data_offsets"][0]
        assert start % weight.itemsize == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("value", [1.0, np.nan, -np.inf, 1e-40])
def test_saving_never_drops_a_weight(file, small_pieces, dtype, value):
    weight, mask = pruned((20, 20), dtype)
    js.save(file, {"w": weight}, {"w": mask})
    before = file.read_bytes()
    weight[tuple(np.argwhere(~mask)[-1])] = value
    with pytest.raises(ValueError, match=r"'w' has the non-zero weight.*apply_masks"):
        js.save(file, {"w": weight}, {"w": mask})
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_masks_must_fit(file):
    with pytest.raises(ValueError, match="'v' has no leaf"):
        js.save(file, {"w": np.ones((2, 3))}, {"v": np.ones((2, 3), bool)})
    with pytest.raises(ValueError, match=r"\(1, 3\).*\(2, 3\)"):
        js.save(file, {"w": np.ones((2, 3))}, {"w": np.ones((1, 3), bool)})
    with pytest.raises(TypeError, match=r"outside `jax\.jit`"):
        jax.jit(lambda w: js.save(file, {"w": w}, {}))(1.0)


def test_awkward_arrays_and_names(file, small_pieces):
    weight, mask = pruned((12, 10))
    params = {
        "__metadata__": weight.T,
        "jaxsparse.mask.0": weight,
        "\ud800\n": np.zeros((0, 3), np.float32),
        "": np.float32(2),
        "emptied": np.zeros((4, 4), np.float32),
        "many axes": np.ones((1,) * 40, np.float64),
    }
    masks = {"__metadata__": mask.T, "": np.True_, "emptied": np.zeros((4, 4), bool)}
    masks["\ud800\n"] = np.zeros((0, 3), bool)
    js.save(file, params, masks | {"jaxsparse.mask.0": pack(mask)})
    loaded, loaded_masks = js.load(file)
    assert_same(loaded, params)
    assert_same(loaded_masks, masks | {"jaxsparse.mask.0": mask})
    assert_same(js.load_masks(file), loaded_masks)


def test_dicts_and_lists_come_back_without_like(file):
    weight, mask = pruned((4, 4))
    params = {"mlp/~/linear": {"w": weight}, "layers": [{"b": weight[0]}, None, {}]}
    js.save(file, params, {"mlp/~/linear/w": mask})
    loaded, _ = js.load(file)
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    assert_same(loaded["mlp/~/linear"], {"w": weight})
    assert_same(loaded["layers"][0], {"b": weight[0]})


def test_modules_come_back_with_like(file):
    def build(seed):
        rngs = nnx.Rngs(seed)
        return {
            "nnx": nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)),
            "eqx": eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(seed)),
        }

    masks = {"nnx/layers/0/kernel": random_mask((4, 4)), "eqx/layers/1/weight": random_mask((4, 4))}
    model = js.apply_masks(build(0), masks)
    js.save(file, model, masks)
    loaded, loaded_masks = js.load(file, like=build(1))
    assert_same(loaded_masks, masks)
    for name in model:
        assert np.array_equal(loaded[name](jnp.ones(4)), model[name](jnp.ones(4)))
    assert np.array_equal(js.load(file)[0]["eqx"]["layers/0/bias"], model["eqx"].layers[0].bias)


@pytest.mark.parametrize("spec", [("x",), (None, "x"), ("y", "x"), (None, None, "y")])
def test_like_gives_the_sharding(file, small_pieces, spec):
    weight, mask = pruned((8, 12, 10))
    params = jax.device_put({"w": weight, "dense": weight + 1}, sharded(*spec))
    js.save(file, params, {"w": mask})
    loaded, masks = js.load(file, like=params)
    assert_same(loaded, params)
    assert_same(masks, {"w": mask})
    assert loaded["w"].sharding == loaded["dense"].sharding == masks["w"].sharding == sharded(*spec)


def test_like_is_checked_and_casts_on_request(file):
    weight, mask = pruned((4, 4))
    js.save(file, {"a.w": weight}, {"a.w": mask})
    like = {"a": {"w": jax.ShapeDtypeStruct((4, 4), jnp.bfloat16)}}
    with pytest.raises(js.StateDictError, match=r"(?s)model\.safetensors.*float32, not bfloat16"):
        js.load(file, like=like)
    params, masks = js.load(file, like=like, cast=True)
    assert_same(params["a"], {"w": weight.astype("bfloat16")})
    assert_same(masks, {"a/w": mask})


def test_masks_follow_their_weights_into_a_changed_model(file, caplog):
    weight, mask = pruned((4, 4))
    js.save(file, {"old": weight, "head": weight}, {"old": mask, "head": mask})
    like = {"new": np.ones_like(weight), "added": np.ones(3, "f4")}
    with pytest.raises(js.StateDictError, match="added"):
        js.load(file, like=like, rename={"new": "old"})
    params, masks = js.load(file, like=like, rename={"new": "old"}, strict=False)
    assert_same(params, {"new": weight, "added": like["added"]})
    assert_same(masks, {"new": mask})
    assert "head" in caplog.text
    with pytest.raises(ValueError, match="like=, which was not given"):
        js.load(file, strict=False)


def test_other_files_are_not_checkpoints(file):
    with pytest.raises(ValueError, match=r"cannot end in \.npz"):
        js.save(file.with_suffix(".npz"), {"w": np.ones(3)}, {})
    js.save_masks(file, {"w": random_mask((4,))})
    with pytest.raises(js.FileFormatError, match=r"mask store.*load_masks"):
        js.load(file)
    safetensors.numpy.save_file({"w": np.ones(3)}, file)
    with pytest.raises(js.FileFormatError, match="plain safetensors"):
        js.load(file)
