import contextlib
import sqlite3
import tracemalloc
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import PartitionSpec

import jaxsparse as js
from jaxsparse.masks.packing import PackedMask, pack
from jaxsparse.storage import containers
from jaxsparse.storage.containers import open_container
from jaxsparse.storage.mask_stores import MaskStore
from tests.storage.helpers import (
    assert_same,
    bits_of,
    flip_byte_of,
    random_mask,
    read_by_specification,
    read_container,
    sharded,
)

SHAPES = [(), (0,), (3, 0), (1,), (13,), (5, 7), (40, 1), (16, 24), (3, 5, 3, 3), (2, 3, 150)]


def test_round_trip_at_one_bit_a_weight(store, small_pieces):
    masks = {f"layer{i}/kernel": random_mask(shape, i) for i, shape in enumerate(SHAPES)}
    js.save_masks(store, masks)
    loaded = js.load_masks(store)
    assert_same(loaded, masks)
    assert list(loaded) == list(masks)
    assert all(isinstance(mask, jax.Array) for mask in loaded.values())
    assert_same(read_by_specification(store)[1], masks)
    sizes = sorted(map(len, read_container(store)[1].values()))
    assert sizes == sorted(-(-mask.size // 8) for mask in masks.values())
    assert js.list_masks(store) == {name: mask.shape for name, mask in masks.items()}


def test_what_could_not_be_read_back_is_not_written(store, monkeypatch):
    monkeypatch.setattr(containers, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="several files"):
        js.save_masks(store, {"w" * 1000: random_mask((4,))})
    assert not store.exists()


def test_no_masks(store):
    js.save_masks(store, {})
    assert js.load_masks(store) == {}


def test_arrays_of_any_layout_are_saved(store):
    mask = random_mask((16, 8))
    masks = {
        "transposed": mask.T,
        "strided": mask[::2, ::-1],
        "sharded": jax.device_put(mask, sharded("x", "y")),
    }
    js.save_masks(store, masks | {"floats": mask.astype(">f4")})
    assert_same(js.load_masks(store), masks | {"floats": mask})


def test_names_are_data(store):
    names = [
        "",
        "../../up",
        "/abs",
        "a\\b",
        "x'); DROP TABLE chunks;--",
        "nul\0",
        "\ud800",
        "é/权重",
    ]
    names += ["__metadata__", "jaxsparse.metadata", "jaxsparse.mask.0", "a.npy", "A", "a", "%_"]
    masks = {name: random_mask((4, 5), i) for i, name in enumerate(names)}
    js.save_masks(store, masks)
    assert_same(js.load_masks(store), masks)
    for name in names:
        assert_same(js.load_masks(store, names=name), {name: masks[name]})
    assert list(store.parent.iterdir()) == [store]
    assert all(key.startswith("jaxsparse.mask.") for key in read_container(store)[1])


def test_a_file_name_is_not_an_address(tmp_path):
    path = tmp_path / "a?mode=memory#%41 é.sqlite"
    js.save_masks(str(path), {"w": random_mask((9,))})
    assert_same(js.load_masks(path), {"w": random_mask((9,))})
    assert list(tmp_path.iterdir()) == [path]


def test_kind_overrides_the_extension(store):
    kind, path, masks = store.suffix[1:], store.with_suffix(".bin"), {"w": random_mask((9,))}
    js.save_masks(path, masks, kind=kind.upper())
    assert_same(js.load_masks(path, kind=kind), masks)
    with pytest.raises(js.FileFormatError, match=r"masks\.bin.*kind="):
        js.load_masks(path)
    with pytest.raises(ValueError, match="kind='leveldb' is unknown"):
        js.load_masks(path, kind="leveldb")


def test_one_mask_is_read_without_the_rest(store):
    masks = {"a": random_mask((40, 40), 1), "b": random_mask((40, 40), 2)}
    js.save_masks(store, masks)
    flip_byte_of(store, bits_of(masks["a"]))
    assert_same(js.load_masks(store, names={"table": "b"}), {"table": masks["b"]})
    assert_same(js.load_masks(store, names=["b"]), {"b": masks["b"]})
    with pytest.raises(js.FileFormatError, match="checksum fails in the mask of 'a'"):
        js.load_masks(store)


def test_a_missing_name_is_shown_with_its_path_and_the_nearest(store):
    js.save_masks(store, {"user_table": random_mask((4, 4))})
    with pytest.raises(ValueError, match=r"masks\..*'usr_table'.*'users/embedding'.*'user_table'"):
        js.load_masks(store, names={"users/embedding": "usr_table"})


def test_a_mask_over_the_blob_limit(tmp_path, monkeypatch):
    connect, limit = sqlite3.connect, 300_000

    def with_low_limit(*args, **kwargs):
        database = connect(*args, **kwargs)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limit)
        return database

    monkeypatch.setattr(sqlite3, "connect", with_low_limit)
    mask = random_mask((2500, 2001))  # Over twice the limit.
    js.save_masks(tmp_path / "masks.db", {"table": mask})
    assert_same(js.load_masks(tmp_path / "masks.db"), {"table": mask})


def test_another_programs_database_is_neither_read_nor_replaced(tmp_path):
    path = tmp_path / "shop.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE orders (id)")
    before = path.read_bytes()
    with pytest.raises(js.FileFormatError, match=r"shop\.sqlite.*would replace"):
        js.save_masks(path, {"w": random_mask((4,))})
    with pytest.raises(js.FileFormatError, match="not a jaxsparse mask store"):
        js.load_masks(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        ({"w": np.array([0.0, 0.5])}, ValueError, "'w' holds the value 0.5"),
        ({"w": np.array(["1"])}, ValueError, "'w' holds values of type"),
        ({"dense": {"kernel": np.ones(2, bool)}}, TypeError, "flat dict"),
        ([np.ones(2, bool)], TypeError, "flat dict"),
        ({"w": jax.ShapeDtypeStruct((2,), bool)}, TypeError, "no values"),
        ({"w": PackedMask(np.zeros(3, np.uint8), (8,), 0)}, ValueError, r"bits of shape \(1,\)"),
    ],
)
def test_what_is_no_mask_is_not_saved(store, masks, error, message):
    with pytest.raises(error, match=message):
        js.save_masks(store, masks)
    assert not list(store.parent.iterdir())


class TestLike:
    @pytest.mark.parametrize("explicit", [False, True])
    def test_masks_get_the_sharding_of_their_weights(self, store, small_pieces, explicit):
        specs = [("x",), (None, "x"), ("y", None, "x"), (("x", "y"),), ()]
        shape = (8, 12, 20)
        like = {
            str(i): jax.ShapeDtypeStruct(
                shape, jnp.bfloat16, sharding=sharded(*s, explicit=explicit)
            )
            for i, s in enumerate(specs)
        }
        masks = {name: random_mask(shape, int(name)) for name in like}
        js.save_masks(store, masks)
        loaded = js.load_masks(store, like=like)
        assert_same(loaded, masks)
        assert all(loaded[name].sharding == like[name].sharding for name in like)

    def test_only_the_needed_rows_of_a_checkpoint_are_read(self, file, small_pieces):
        mask = random_mask((64, 40))
        js.save(file, {"w": mask.astype("f2")}, {"w": mask})
        flip_byte_of(file, bits_of(mask[24:40]))
        first, last = (range(16), range(40)), (range(48, 64), range(10, 20))
        with open_container(file, "safetensors") as container:
            stored = MaskStore(container).mask("w")
            top, bottom = stored.read_regions([first, last])
            with pytest.raises(js.FileFormatError, match="checksum"):
                stored.read_regions([(range(24, 40), range(40))])
        assert_same({0: top, 1: bottom}, {0: mask[:16], 1: mask[48:, 10:20]})

    def test_a_module_and_free_arrays(self, file):
        model = nnx.eval_shape(lambda: nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
        js.save_masks(file, {"kernel": random_mask((4, 6))})
        assert_same(js.load_masks(file, like=model), {"kernel": random_mask((4, 6))})
        assert not js.load_masks(file, like={"kernel": jnp.ones((4, 6))})["kernel"].committed

    def test_shapes_from_eval_shape_take_the_current_mesh(self, file):
        sharding = sharded("x", None, explicit=True)
        js.save_masks(file, {"w": random_mask((8, 2))})
        with jax.set_mesh(sharding.mesh):
            like = jax.eval_shape(lambda: {"w": jnp.ones((8, 2), out_sharding=sharding.spec)})
            assert js.load_masks(file, like=like)["w"].sharding == sharding

    def test_misfits_are_refused(self, file):
        js.save_masks(file, {"blob": random_mask((4, 6))})
        with pytest.raises(ValueError, match=r"'blob' in .*model.*\(4, 6\).*\(6, 4\)"):
            js.load_masks(file, like={"w": np.ones((6, 4))}, names={"w": "blob"})
        with pytest.raises(ValueError, match=r"'blob' has no leaf.*names="):
            js.load_masks(file, like={"w": np.ones((4, 6))})


class TestPacked:
    @pytest.mark.parametrize("shape", [(203,), (21, 13), (3, 11, 20), (0, 3), (30, 3, 2)])
    def test_any_axis_in_and_out(self, file, small_pieces, shape):
        mask = random_mask(shape)
        for axis in range(len(shape)):
            js.save_masks(file, {"w": pack(mask, axis)})
            assert_same(read_by_specification(file)[1], {"w": mask})
            packed = js.load_masks(file, packed=True, axis=axis - len(shape))["w"]
            assert (packed.shape, packed.axis) == (shape, axis)
            assert_same({0: packed.bits}, {0: np.packbits(mask, axis, bitorder="little")})

    @pytest.mark.parametrize(
        ("shape", "spec", "axis", "bits_spec"),
        [
            ((32, 16), ("x", None), 1, ("x", None)),
            ((32, 16), ("x", "y"), 1, ("x", "y")),
            ((32, 16), (None, "x"), 0, (None, "x")),
            ((32, 1), ("x", None), 0, ("x", None)),
            ((12, 1), ("x", None), 1, ("x", None)),
            ((12, 6), ("x", "y"), 1, ("x", None)),
        ],
    )
    def test_the_axis_suits_the_sharding(self, file, small_pieces, shape, spec, axis, bits_spec):
        mask = random_mask(shape)
        js.save_masks(file, {"w": mask})
        like = {"w": jax.ShapeDtypeStruct(shape, np.float32, sharding=sharded(*spec))}
        packed = js.load_masks(file, like=like, packed=True)["w"]
        assert (packed.axis, packed.bits.sharding.spec) == (axis, PartitionSpec(*bits_spec))
        assert_same({0: packed.bits}, {0: np.packbits(mask, axis, bitorder="little")})

    def test_a_large_mask_is_never_unpacked_whole(self, store):
        shape = (2**20, 64)
        bits = np.random.default_rng(0).integers(0, 256, (shape[0], 8), np.uint8)
        tracemalloc.start()
        try:
            js.save_masks(store, {"table": PackedMask(bits, shape, 1)})
            loaded = js.load_masks(store, packed=True, max_bytes=bits.size)["table"]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert np.array_equal(loaded.bits, bits)
        assert peak < 3 * bits.size

    def test_bad_axes(self, file):
        js.save_masks(file, {"w": random_mask((4, 6))})
        with pytest.raises(ValueError, match="needs packed=True"):
            js.load_masks(file, axis=0)
        with pytest.raises(ValueError, match="no axis 2"):
            js.load_masks(file, packed=True, axis=2)


def save_as_others_do(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)


@pytest.mark.parametrize("extension", [".safetensors", ".npz"])
class TestOtherTools:
    def test_zeros_and_ones_of_any_dtype(self, file, extension):
        path, mask = file.with_suffix(extension), random_mask((5, 7))
        dtypes = ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "float64"]
        save_as_others_do(path, {dtype: mask.astype(dtype) for dtype in dtypes})
        assert_same(js.load_masks(path), dict.fromkeys(dtypes, mask))

    @pytest.mark.parametrize("suffix", ["_mask", ".asp_mask"])
    def test_masks_among_the_weights(self, file, extension, suffix):
        path, mask = file.with_suffix(extension), random_mask((4, 8))
        name = f"layers.0.weight{suffix}"
        save_as_others_do(path, {name: mask.astype("f4"), "layers.0.bias": np.full(4, 0.25)})
        like, expected = {"layers": [{"weight": np.ones((4, 8))}]}, {"layers/0/weight": mask}
        assert_same(js.load_masks(path, like=like, suffix=suffix), expected)
        assert_same(js.load_masks(path, like=like, names={"layers/0/weight": name}), expected)
        assert_same(
            js.load_masks(path, like=like, names="layers.0.weight", suffix=suffix), expected
        )
        assert_same(js.load_masks(path, names="layers/0/weight", suffix=suffix), expected)
        assert_same(js.load_masks(path, suffix=suffix), {"layers.0.weight": mask})
        with pytest.raises(js.FileFormatError, match=r"'layers\.0\.bias' is not a mask.*suffix="):
            js.load_masks(path)
        with pytest.raises(ValueError, match="ends in '_other'"):
            js.load_masks(path, suffix="_other")

    @pytest.mark.parametrize(
        "values",
        [
            np.float32([1, 0.5]),
            np.float32([np.nan]),
            np.int8([0, -1]),
            np.uint8([0, 255]),
            np.uint8([1, 2]).view(bool),
            np.complex64([1]),
        ],
    )
    def test_other_values_are_refused(self, file, extension, values):
        save_as_others_do(file.with_suffix(extension), {"m": values})
        with pytest.raises(js.FileFormatError, match="'m' is not a mask of 0 and 1"):
            js.load_masks(file.with_suffix(extension))


def test_column_major_and_big_endian_members(tmp_path):
    mask = random_mask((5, 7))
    np.savez(tmp_path / "m.npz", f=np.asfortranarray(mask), big=mask.astype(">f4"))
    assert_same(js.load_masks(tmp_path / "m.npz"), {"f": mask, "big": mask})


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    path = tmp_path / "m.npz"
    np.savez(path, objects=np.array([Marker()]), mask=np.ones(3, bool))
    with pytest.raises(js.FileFormatError, match="pickled objects"):
        js.load_masks(path)
    assert_same(js.load_masks(path, names="mask"), {"mask": np.ones(3, bool)})
    assert not (tmp_path / "unpickled").exists()


def test_a_pytorch_archive_is_foreign(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}.")
    with pytest.raises(js.FileFormatError, match=r"not an npz file.*data\.pkl"):
        js.load_masks(tmp_path / "m.npz")
