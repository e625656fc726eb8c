"""Reading and editing files by their specification, with none of jaxsparse's code."""

import contextlib
import itertools
import json
import math
import sqlite3
import zlib

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

KINDS = ["safetensors", "npz", "sqlite"]


def random_mask(shape, seed=0, density=0.5):
    return np.asarray(np.random.default_rng(seed).random(shape) < density)


def assert_same(found, expected):
    """The same names, dtypes, shapes and bits."""
    assert set(found) == set(expected)
    for name in expected:
        a, b = np.asarray(found[name]), np.asarray(expected[name])
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), name


def sharded(*spec, explicit=False):
    axis_type = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(axis_type,) * 2)
    return NamedSharding(mesh, PartitionSpec(*spec))


def split_safetensors(path):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join_safetensors(path, header, payload):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + payload)


def read_container(path):
    """The metadata, and the bytes of each array."""
    if path.suffix == ".safetensors":
        header, payload = split_safetensors(path)
        metadata = header.pop("__metadata__")
        return metadata, {key: payload[slice(*e["data_offsets"])] for key, e in header.items()}
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key: archive[key].tobytes() for key in archive}
        return json.loads(arrays.pop("jaxsparse.metadata")), arrays
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        arrays = {key: b"" for (key,) in database.execute("SELECT key FROM arrays")}
        for key, data in database.execute("SELECT key, data FROM chunks ORDER BY number"):
            arrays[key] += data
        return dict(database.execute("SELECT key, value FROM metadata")), arrays


def manifest_checksum(metadata):
    fields = [metadata[f"jaxsparse.{field}"] for field in ("format", "version", "manifest")]
    return format(zlib.crc32("\n".join(fields).encode()), "08x")


def manifest_of(path):
    return json.loads(read_container(path)[0]["jaxsparse.manifest"])


def block_checksums(data, block):
    return "".join(f"{zlib.crc32(data[i : i + block]):08x}" for i in range(0, len(data), block))


def in_tiles(array, tile):
    """The elements of an array, tile after tile."""
    cuts = [
        [slice(i, i + t) for i in range(0, n, t)] for n, t in zip(array.shape, tile, strict=True)
    ]
    return np.concatenate([array[index].ravel() for index in itertools.product(*cuts)])


def write_by_specification(path, mask, tile):
    """A safetensors store of the one tiled mask "w", as docs/formats.md describes it."""
    data = np.packbits(in_tiles(mask, tile), bitorder="little")
    manifest = {
        "tensors": {"w": {"shape": mask.shape, "mask": "bits", "tile": tile}},
        "block": 1000,
        "crc32": {"bits": block_checksums(data, math.ceil(math.prod(tile) / 8))},
    }
    fields = {"format": "masks", "version": "1", "manifest": json.dumps(manifest)}
    metadata = {f"jaxsparse.{field}": text for field, text in fields.items()}
    metadata["jaxsparse.crc32"] = manifest_checksum(metadata)
    safetensors.numpy.save_file({"bits": data}, path, metadata)


def read_by_specification(path):
    """The tensors and the masks of a file, as docs/formats.md describes them."""
    metadata, arrays = read_container(path)
    assert metadata["jaxsparse.crc32"] == manifest_checksum(metadata)
    manifest = json.loads(metadata["jaxsparse.manifest"])
    tiled = {t["mask"]: t["tile"] for t in manifest["tensors"].values() if "tile" in t}
    for key, data in arrays.items():
        block = math.ceil(math.prod(tiled[key]) / 8) if key in tiled else manifest["block"]
        assert manifest["crc32"][key] == block_checksums(data, block)
    tensors, masks = {}, {}
    for name, about in manifest["tensors"].items():
        keep = np.ones(about["shape"], bool)
        if "mask" in about:
            data, order = np.frombuffer(arrays[about["mask"]], np.uint8), slice(None)
            entries = (data[:, None] >> np.arange(8, dtype=np.uint8) & 1).ravel()
            assert not entries[keep.size :].any()
            if "tile" in about:
                numbers = np.arange(keep.size, dtype=np.int32).reshape(keep.shape)
                order = in_tiles(numbers, about["tile"])
            keep.reshape(-1)[order] = entries[: keep.size]
            masks[name] = keep
        if "values" in about:
            tensors[name] = np.zeros(keep.shape, about["dtype"])
            tensors[name][keep] = np.frombuffer(arrays[about["values"]], about["dtype"])
    return tensors, masks


def edit_manifest(path, edit, **fields):
    """Changes a safetensors file's manifest as another writer might, with a right checksum."""
    header, payload = split_safetensors(path)
    metadata = header["__metadata__"]
    manifest = json.loads(metadata["jaxsparse.manifest"])
    edit(manifest)
    metadata["jaxsparse.manifest"] = json.dumps(manifest)
    metadata.update({f"jaxsparse.{field}": value for field, value in fields.items()})
    metadata["jaxsparse.crc32"] = manifest_checksum(metadata)
    join_safetensors(path, header, payload)


def flip_byte_of(path, content):
    """Damages the middle of the place where `content` stands in a file."""
    data = bytearray(path.read_bytes())
    data[data.index(content) + len(content) // 2] ^= 0x10
    path.write_bytes(data)


def bits_of(mask):
    return np.packbits(mask, bitorder="little").tobytes()
