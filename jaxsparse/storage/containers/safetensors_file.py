"""Safetensors files, streamed.

The `safetensors` package (0.8) cannot do this job. It writes only tensors that are all in memory
at once. It does not read float8 into NumPy, nor tell where a tensor's bytes are. For a part of a
tensor it either reads all of it or maps the file, and `bytes_at` says why a map will not do. The
tests exchange files with that package in both directions.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.storage.containers.common import (
    JSON_STARTS,
    Container,
    bytes_at,
    parse_metadata,
    size_of,
    write_behind,
)
from jaxsparse.storage.errors import (
    MAX_HEADER_BYTES,
    FileFormatError,
    corrupted,
    is_count,
    parse_object,
    parse_shape,
    truncated,
)
from jaxsparse.storage.streams import ChunkedArray, Shaped, from_bytes

METADATA = "__metadata__"

DTYPES = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


@contextlib.contextmanager
def read(path: Path, file: BinaryIO) -> Iterator[Container]:
    """Checks the header against the file."""
    header, origin = _read_header(path, file)
    metadata = header.pop(METADATA, None)
    entries = {name: _parse_entry(path, name, entry) for name, entry in header.items()}
    end = 0
    for name, (offset, array) in sorted(entries.items(), key=lambda e: (e[1][0], e[1][1].size)):
        if offset != end:
            raise corrupted(path, f"{name!r} does not start where the tensor before it ends")
        end += array.nbytes
    size = size_of(file)
    if origin + end > size:
        raise truncated(path, size, origin + end)
    if origin + end < size:
        raise corrupted(path, f"{size - origin - end:,} bytes follow its last tensor")
    arrays = {
        name: from_bytes(array.shape, array.dtype, bytes_at(path, file, origin + offset))
        for name, (offset, array) in entries.items()
    }
    yield Container(path, arrays, parse_metadata(path, {} if metadata is None else metadata))


def _read_header(path: Path, file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The header, and the position of the first byte after it."""
    size = size_of(file)
    file.seek(0)
    start = file.read(9)
    if len(start) < 9:
        raise FileFormatError(path, f"the file is truncated or foreign: it has only {size} bytes")
    if start[8:] not in JSON_STARTS:
        raise FileFormatError(path, "this is not a safetensors file, or its start is corrupted")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise corrupted(
            path, f"its header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
        )
    if 8 + length > size:
        raise truncated(path, size, 8 + length)
    file.seek(8)
    return parse_object(path, "its header", file.read(length)), 8 + length


def _parse_entry(path: Path, name: str, entry: Any) -> tuple[int, Shaped]:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [start, stop]}:
            if code not in DTYPES:
                raise FileFormatError(path, f"{name!r} has the unsupported dtype {code!r:.40}")
            array = Shaped(parse_shape(path, name, shape), DTYPES[code])
            if not (is_count(start) and is_count(stop) and stop - start == array.nbytes):
                raise corrupted(
                    path, f"the offsets of {name!r} do not span the {array.nbytes:,} bytes it needs"
                )
            return start, array
    raise corrupted(path, f"the entry for {name!r} lacks its dtype, shape or offsets")


def write(
    path: Path, arrays: Mapping[str, ChunkedArray], metadata: Callable[[], Mapping[str, str]]
) -> None:
    """Writes the tensors, and then the header in front of them."""
    # The format allows no padding, so only this order starts every tensor on a multiple of its
    # width, as readers that map the file need.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    entries = _entries(arrays)
    origin = len(_header(entries, metadata()))
    with path.open("wb") as file:
        file.seek(origin)
        write_behind(file, (chunk for array in arrays.values() for chunk in array.as_bytes()))
        header = _header(entries, metadata())
        assert len(header) == origin
        file.seek(0)
        file.write(header)


def _entries(arrays: Mapping[str, ChunkedArray]) -> dict[str, Any]:
    entries = {}
    start = 0
    for name, array in arrays.items():
        if name == METADATA or array.dtype not in CODES:
            raise InputError(f"A safetensors file cannot hold {name!r}, of dtype {array.dtype}.")
        offsets = [start, start + array.nbytes]
        start += array.nbytes
        entries[name] = {"dtype": CODES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    return entries


def _header(entries: dict[str, Any], metadata: Mapping[str, str]) -> bytes:
    content = {METADATA: dict(metadata), **entries} if metadata else entries
    text = json.dumps(content, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError(
            f"The header would take {len(text):,} bytes, over the {MAX_HEADER_BYTES:,} that "
            "safetensors allows. Save the arrays in several files."
        )
    return len(text).to_bytes(8, "little") + text
