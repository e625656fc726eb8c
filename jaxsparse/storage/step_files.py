"""The file of one saved step: a checksum, and MessagePack in which arrays leave out their zeros."""

import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxsparse.storage.atomic import replacing
from jaxsparse.storage.errors import corrupted

_NON_ZERO = "jaxsparse:non_zero"
_CHECKSUM_BYTES = 4


def write_step(path: Path, value: Any) -> None:
    """Writes a tree atomically, for its owner alone."""
    content = serialization.msgpack_serialize(_packed(value), in_place=True)
    with replacing(path) as draft, draft.open("wb") as file:
        draft.chmod(0o600)
        file.write(_checksum(content))
        file.write(content)


def read_step(path: Path) -> Any:
    """The tree of `write_step`."""
    with path.open("rb") as file:
        checksum = file.read(_CHECKSUM_BYTES)
        content = file.read()
    if not content or checksum != _checksum(content):
        raise corrupted(path, "its checksum does not match")
    return _unpacked(serialization.msgpack_restore(content))


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _packed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _packed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_packed(each) for each in value]
    if not isinstance(value, np.ndarray | jax.Array):
        return value
    flat = np.asarray(value).ravel()
    non_zero = flat.view(f"u{flat.itemsize}") != 0  # By the bits, so that -0.0 stays.
    # All that a mask has left is True.
    values = np.array(True) if flat.dtype == bool else flat.compress(non_zero)
    return {_NON_ZERO: np.packbits(non_zero), "values": values, "shape": list(value.shape)}


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpacked(each) for each in value]
    if not isinstance(value, dict):
        return value
    if _NON_ZERO not in value:
        return {key: _unpacked(each) for key, each in value.items()}
    array = np.zeros(value["shape"], value["values"].dtype)
    non_zero = np.unpackbits(value[_NON_ZERO], count=array.size).view(bool)
    array.reshape(-1)[non_zero] = value["values"]
    return array
