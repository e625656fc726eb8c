"""The versioned, checksummed layer that every jaxsparse file adds to its container.

docs/formats.md is the specification. Files that were once written must always open.
"""

import dataclasses
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxsparse.storage.containers import Container, write_container
from jaxsparse.storage.containers.common import RESERVED
from jaxsparse.storage.errors import FileFormatError, PathLike, corrupted, is_count, parse_object
from jaxsparse.storage.streams import (
    ChunkedArray,
    LazyArray,
    Shaped,
    from_bytes,
    in_multiples,
    raw_bytes,
)

VERSIONS = {"masks": 1, "checkpoint": 1, "shrunk": 2}
"""The version of each format that is written, which is also the newest that is read."""

BLOCK = 2**18
"""Bytes per checksum. With one for each block, a part of an array is verified on its own."""

_FIELDS = tuple(RESERVED + field for field in ("format", "version", "manifest", "crc32"))


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a jaxsparse file says of itself."""

    container: Container
    format: str
    content: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.container.path

    @property
    def tensors(self) -> dict[str, dict[str, Any]]:
        """The description of each named tensor."""
        return self.content["tensors"]

    def payload(self, name: str, field: str, block: int | None = None) -> LazyArray:
        """The array that `field` of a tensor points to, verified as it is read.

        `block` is its bytes per checksum, if it does not have those of the file.
        """
        key = self.tensors[name].get(field)
        block = block or self.content["block"]
        if not isinstance(key, str) or key not in self.container.arrays:
            raise corrupted(self.path, f"it has lost the {field} of {name!r}")
        array = self.container.arrays[key]
        sums = self.content["crc32"].get(key)
        width = array.dtype.itemsize
        if not width or block % width or array.dtype.hasobject:
            raise corrupted(self.path, f"the {field} of {name!r} cannot be of dtype {array.dtype}")
        if not isinstance(sums, str) or len(sums) != _digit_count(array, block):
            raise corrupted(self.path, f"checksums do not cover the {field} of {name!r}")

        def read_bytes(start: int, stop: int) -> np.ndarray:
            first = start - start % block
            last = min(stop + -stop % block, array.nbytes)
            data = raw_bytes(array.read(first // width, last // width))
            if not sums.startswith(_block_checksums(data, block), 8 * (first // block)):
                raise corrupted(self.path, f"a checksum fails in the {field} of {name!r}")
            return data[start - first : stop - first]

        return from_bytes(array.shape, array.dtype, read_bytes)


def read_manifest(container: Container) -> Manifest | None:
    """The checked manifest of a jaxsparse file, or None for a file that another tool wrote."""
    path = container.path
    # Any trace counts, or damage to one key would pass packed bits off as a foreign array.
    if not any(key.startswith(RESERVED) for key in [*container.metadata, *container.arrays]):
        return None
    format_, version, text, checksum = (container.metadata.get(field) for field in _FIELDS)
    if format_ is None or version is None or not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise corrupted(path, "jaxsparse wrote it, but its format or version is gone")
    if format_ not in VERSIONS:
        raise FileFormatError(
            path, f"its format {format_!r:.40} is corrupted, or needs a newer release of jaxsparse"
        )
    if int(version) > VERSIONS[format_]:
        raise FileFormatError(
            path,
            f"it has version {version} of the {format_} format, newer than the version "
            f"{VERSIONS[format_]} that this release reads. Upgrade jaxsparse.",
        )
    if text is None or checksum != _checksum(format_, version, text):
        raise corrupted(path, "the checksum of its manifest fails")
    content = parse_object(path, "its manifest", text)
    match content:
        case {"block": block, "crc32": dict(), "tensors": dict(tensors)} if (
            is_count(block) and block and all(isinstance(t, dict) for t in tensors.values())
        ):
            return Manifest(container, format_, content)
    raise corrupted(path, "its manifest lacks the block size, the checksums or the tensors")


def write_with_manifest(
    path: PathLike,
    kind: str,
    format_: str,
    content: Mapping[str, Any],
    arrays: Mapping[str, ChunkedArray],
    metadata: Mapping[str, str] | None = None,
    blocks: Mapping[str, int] | None = None,
) -> None:
    """Writes arrays, and a manifest of `content` and their checksums.

    `blocks` has the bytes per checksum of the arrays that do not have those of the file.
    """
    block_of = dict.fromkeys(arrays, BLOCK) | dict(blocks or {})
    # Zeros hold each place, since the header's length is needed before the arrays are written.
    sums = {key: "0" * _digit_count(array, block_of[key]) for key, array in arrays.items()}

    def summing(key: str) -> Iterator[np.ndarray]:
        digits = []
        for chunk in in_multiples(arrays[key].as_bytes(), block_of[key]):
            digits.append(_block_checksums(chunk, block_of[key]))
            yield chunk
        sums[key] = "".join(digits)

    def describe() -> dict[str, str]:
        text = json.dumps({**content, "block": BLOCK, "crc32": sums}, separators=(",", ":"))
        fields = (format_, str(VERSIONS[format_]), text)
        return {
            **(metadata or {}),
            **dict(zip(_FIELDS, (*fields, _checksum(*fields)), strict=True)),
        }

    summed = {key: dataclasses.replace(array, chunks=summing(key)) for key, array in arrays.items()}
    write_container(path, kind, summed, describe)


def own_metadata(container: Container) -> dict[str, str]:
    """A file's metadata without what jaxsparse added."""
    return {key: text for key, text in container.metadata.items() if not key.startswith(RESERVED)}


def _digit_count(array: Shaped, block: int) -> int:
    return 8 * -(-array.nbytes // block)


def _block_checksums(data: np.ndarray, block: int) -> str:
    view = data.data
    sums = [zlib.crc32(view[start : start + block]) for start in range(0, data.size, block)]
    return np.array(sums, ">u4").tobytes().hex()


def _checksum(*fields: str) -> str:
    text = "\n".join(fields).encode(errors="replace")
    return f"{zlib.crc32(text):08x}"
