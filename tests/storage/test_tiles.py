import itertools
import math
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.masks.packing import PackedMask
from jaxsparse.storage import bits, streams, tiles
from jaxsparse.storage.containers import kind_of, open_container
from jaxsparse.storage.mask_stores import MaskStore
from tests.storage.helpers import (
    assert_same,
    bits_of,
    edit_manifest,
    flip_byte_of,
    in_tiles,
    manifest_of,
    random_mask,
    read_by_specification,
    sharded,
    write_by_specification,
)

SHAPES = [(203,), (320,), (21, 13), (19, 48), (2, 400), (150, 1), (1, 150), (75, 2), (9, 11, 7)]
SHAPES += [(3, 1, 37, 16), (3, 3, 5, 32), (13, 7, 3, 3), (2,) * 9, (1,) * 29 + (5, 9, 7)]


def packed_by_numpy(mask, axis):
    return np.packbits(mask, axis, bitorder="little")


def cut_out(array, region):
    return array[tuple(slice(span.start, span.stop) for span in region)]


def test_round_trip(store, small_pieces):
    masks = {str(shape): random_mask(shape) for shape in SHAPES}
    js.save_masks(store, masks)
    assert all("tile" in about for about in manifest_of(store)["tensors"].values())
    assert_same(read_by_specification(store)[1], masks)
    assert_same(js.load_masks(store), masks)
    for axis in (0, -1):
        packed = {
            name: PackedMask(packed_by_numpy(mask, axis), mask.shape, axis % mask.ndim)
            for name, mask in masks.items()
        }
        js.save_masks(store, packed)
        loaded = js.load_masks(store, packed=True, axis=axis)
        assert_same(*({name: m.bits for name, m in each.items()} for each in (loaded, packed)))


@pytest.mark.parametrize("shape", [(67, 70_001), (2, 2**22 + 8), (1,) * 60 + (3, 3, 200, 328)])
def test_round_trip_in_tiles_of_the_real_size(file, shape):
    mask = np.random.default_rng(0).integers(0, 2, shape, np.uint8).view(bool)
    js.save_masks(file, {"w": mask})
    assert 2**14 < math.prod(manifest_of(file)["tensors"]["w"]["tile"]) <= 2**16
    assert_same(read_by_specification(file)[1], {"w": mask})
    assert_same(js.load_masks(file), {"w": mask})


def regions_of(shape):
    ends = [st.lists(st.integers(0, n), min_size=2, max_size=2).map(sorted) for n in shape]
    region = st.tuples(*(pair.map(lambda ends: range(*ends)) for pair in ends))
    return st.lists(region, max_size=3).map(lambda some: [*some, tuple(map(range, shape))][:3])


@hypothesis.settings(max_examples=120)
@hypothesis.given(data=st.data())
def test_any_part_of_any_tiles_that_the_specification_allows(tmp_path_factory, data):
    *shape, last = data.draw(st.lists(st.integers(1, 11), min_size=1, max_size=4))
    tile = [data.draw(st.integers(1, length)) for length in (*shape, last)]
    unit = data.draw(st.sampled_from([1, 8]))
    shape, tile[-1] = (*shape, last * unit), tile[-1] * unit
    mask, path = random_mask(shape), tmp_path_factory.getbasetemp() / "tiles.safetensors"
    write_by_specification(path, mask, tile)
    with pytest.MonkeyPatch.context() as patch, open_container(path, "safetensors") as container:
        patch.setattr(streams, "SLAB", 64)
        patch.setattr(tiles, "BAND", math.prod(tile) * data.draw(st.integers(1, 8)))
        stored = MaskStore(container).mask("w")

        regions = data.draw(regions_of(shape))
        for region, part in zip(regions, stored.read_regions(regions), strict=True):
            assert np.array_equal(part, cut_out(mask, region))

        axis = data.draw(st.integers(0, len(shape) - 1))
        packed = packed_by_numpy(mask, axis)
        regions = data.draw(regions_of(packed.shape))
        for region, part in zip(regions, bits.read_packed(stored, axis, regions), strict=True):
            assert np.array_equal(part, cut_out(packed, region))

        start, stop = sorted(data.draw(st.tuples(*[st.integers(0, mask.size)] * 2)))
        assert np.array_equal(stored.read(start, stop), mask.ravel()[start:stop])


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((256, 256), None),
        ((4096, 4096), (256, 256)),
        ((4096, 11008), (128, 344)),
        ((32, 4096, 4096), (1, 256, 256)),
        ((2**24, 64), (8192, 8)),
        ((2, 2**30), (1, 2**16)),
    ],
)
def test_the_choice_of_tile(shape, tile):
    assert tiles.choose_tile(shape) == tile


def bytes_read():
    """What the kernel has handed to this thread, which includes the reads of SQLite."""
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's counters")
def test_a_process_reads_only_its_part(store, monkeypatch):
    mask = np.random.default_rng(0).integers(0, 2, (4096, 4096), np.uint8).view(bool)
    js.save_masks(store, {"w": mask})
    js.list_masks(store)  # What is imported on first use must not be counted.
    # SQLite reads whole pages of 4 KiB, so up to one more for each of the 16 rows of tiles.
    overhead = 112_000 if store.suffix == ".sqlite" else 24_000

    # Of the eight devices, this process is to hold one.
    device = jax.devices()[-1]
    monkeypatch.setattr(
        jax.sharding.NamedSharding,
        "addressable_devices_indices_map",
        lambda self, shape: {device: self.devices_indices_map(shape)[device]},
    )
    monkeypatch.setattr(
        jax,
        "make_array_from_callback",
        lambda shape, sharding, part: part(sharding.devices_indices_map(shape)[device]),
    )
    specs = [(("x", "y"), None), (None, ("x", "y")), ("x", "y")]
    for spec, packed in itertools.product(specs, [False, True]):
        like = jax.ShapeDtypeStruct(mask.shape, np.float32, sharding=sharded(*spec))
        before = bytes_read()
        loaded = js.load_masks(store, like={"w": like}, packed=packed)["w"]
        count = bytes_read() - before
        part = mask[like.sharding.devices_indices_map(mask.shape)[device]]
        assert part.size / 8 <= count < part.size / 8 + overhead, spec
        if packed:
            loaded, part = loaded.bits, packed_by_numpy(part, loaded.axis)
        assert np.array_equal(loaded, part)


def test_damage_is_found_in_the_tiles_that_are_read(store):
    mask = random_mask((512, 512))
    js.save_masks(store, {"w": mask})
    flip_byte_of(store, bits_of(mask[0, 256:]))
    with open_container(store, kind_of(store)) as container:
        stored = MaskStore(container).mask("w")
        assert np.array_equal(stored.read_regions([(range(512), range(256))])[0], mask[:, :256])
        with pytest.raises(js.FileFormatError, match="checksum fails in the mask of 'w'"):
            stored.read_regions([(range(1), range(511, 512))])


def test_the_order_in_the_specification():
    numbers = np.arange(15).reshape(3, 5)
    assert in_tiles(numbers, (2, 3)).tolist() == [0, 1, 2, 5, 6, 7, 3, 4, 8, 9, 10, 11, 12, 13, 14]


IMPOSSIBLE = [None, 4, "44", {}, [], [4], [4, 4, 1], [0, 4], [-4, -4], [4, 17], [4.0, 4], [True, 4]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"tile": tile}, "'w' cannot have the tile") for tile in [*IMPOSSIBLE, [[4], 4]]]
    + [
        ({"tile": [], "shape": []}, "cannot have the tile"),
        ({"tile": [2**12, 2**11], "shape": [2**20, 2**20]}, "cannot have the tile"),
        ({"tile": [1, 1], "shape": [2**20, 2**20]}, "checksums do not cover"),
        ({"tile": [8, 8]}, "checksums do not cover"),
        ({"shape": [2**20, 2**20]}, "does not have the bits"),
        ({"shape": None}, "impossible shape"),
    ],
)
def test_a_wrong_tile_behind_a_right_checksum(file, fields, cause):
    write_by_specification(file, random_mask((8, 16)), [4, 4])
    edit_manifest(file, lambda manifest: manifest["tensors"]["w"].update(fields))
    for read in (js.load_masks, js.list_masks):
        with pytest.raises(js.FileFormatError, match=f"{file.name}: .*{cause}"):
            read(file)


def test_a_checkpoint_has_no_tiles(file):
    mask = random_mask((8, 16))
    js.save(file, {"w": mask.astype("f4")}, {"w": mask})
    edit_manifest(file, lambda manifest: manifest["tensors"]["w"].update(tile=[8, 16]))
    with pytest.raises(js.FileFormatError, match="cannot have the tile"):
        js.load(file)
