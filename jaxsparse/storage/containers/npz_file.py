"""NumPy's npz archives, streamed, and never unpickled."""

import contextlib
import copy
import io
import json
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.storage.containers.common import (
    RESERVED,
    Container,
    bytes_at,
    parse_metadata,
    size_of,
)
from jaxsparse.storage.errors import (
    MAX_HEADER_BYTES,
    FileFormatError,
    as_corruption,
    corrupted,
    parse_object,
    parse_shape,
)
from jaxsparse.storage.streams import BYTE, ChunkedArray, LazyArray, Shaped, from_bytes, spans

METADATA = RESERVED + "metadata"

# NumPy writes bfloat16 as two untyped bytes, and `jax.numpy.load` reads those back as bfloat16.
_BFLOAT16 = np.dtype(jnp.bfloat16)
_UNTYPED = np.dtype("V2")
_MOST_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_LONGEST_NPY_HEADER = 10_012
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


@contextlib.contextmanager
def read(path: Path, file: BinaryIO) -> Iterator[Container]:
    """Checks every member's header against the archive."""
    with as_corruption(path, "it is truncated, or not a zip archive"):
        archive = zipfile.ZipFile(file)
    with archive:
        reader = _Reader(path, file, archive)
        arrays = {_name(info): reader.array(info) for info in archive.infolist()}
        if len(arrays) != _member_count(file, len(archive.infolist())):
            raise corrupted(path, "its directory has lost or repeated a name")
        yield Container(path, arrays, _read_metadata(path, arrays.pop(METADATA, None)))


def _name(info: zipfile.ZipInfo) -> str:
    return info.filename.removesuffix(".npy")


def _unverified(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """A member without its checksum, so that damage to its payload does not shut out the others."""
    bare = copy.copy(info)
    bare.CRC = None  # type: ignore[assignment]
    return bare


def _member_count(file: BinaryIO, default: int) -> int:
    """How many members the archive's last record counts, which zipfile does not check."""
    file.seek(-22, io.SEEK_END)
    signature, count = struct.unpack("<4s6xH10x", file.read(22))
    return count if signature == b"PK\x05\x06" and count != 0xFFFF else default


def _read_metadata(path: Path, array: LazyArray | None) -> dict[str, str]:
    if array is None:
        return {}
    if array.nbytes > MAX_HEADER_BYTES:
        raise corrupted(path, f"its metadata is over the limit of {MAX_HEADER_BYTES:,} bytes")
    return parse_metadata(path, parse_object(path, "its metadata", array.load().tobytes()))


class _Reader:
    """Makes lazy arrays of an archive's members."""

    def __init__(self, path: Path, file: BinaryIO, archive: zipfile.ZipFile) -> None:
        self.path = path
        self.file = file
        self.archive = archive
        self.last: dict[str, np.ndarray] = {}

    def array(self, info: zipfile.ZipInfo) -> LazyArray:
        name = _name(info)
        self._check_sizes(info)
        array, fortran, skip = self._header(info)
        if not array.dtype.hasobject and skip + array.nbytes != info.file_size:
            raise corrupted(
                self.path, f"{name!r} does not hold the {array.nbytes:,} bytes it needs"
            )
        in_place = info.compress_type == zipfile.ZIP_STORED and not fortran and array.dtype == BYTE
        if in_place and name.startswith(RESERVED) and name != METADATA:
            # These have checksums by block, so a part can be read without the zip's own.
            read_bytes = bytes_at(self.path, self.file, self._data_offset(info) + skip)
            return from_bytes(array.shape, BYTE, read_bytes)
        dtype = _BFLOAT16 if array.dtype == _UNTYPED else array.dtype.newbyteorder("=")

        def read(start: int, stop: int) -> np.ndarray:
            if name not in self.last:
                self.last.clear()
                self.last[name] = self._whole(info, array, fortran, skip).view(dtype)
            return self.last[name][start:stop]

        return LazyArray(array.shape, dtype, read)

    def _check_sizes(self, info: zipfile.ZipInfo) -> None:
        name = _name(info)
        if name == info.filename:
            raise FileFormatError(
                self.path, f"this zip archive is corrupted or not an npz file: it holds {name!r}"
            )
        if info.compress_type not in _MOST_EXPANSION:
            raise corrupted(self.path, f"{name!r} is compressed in a way that NumPy never uses")
        if (
            info.header_offset + info.compress_size > size_of(self.file)
            or info.file_size > info.compress_size * _MOST_EXPANSION[info.compress_type]
        ):
            raise corrupted(
                self.path, f"{name!r} claims {info.file_size:,} bytes, more than the file can hold"
            )

    def _header(self, info: zipfile.ZipInfo) -> tuple[Shaped, bool, int]:
        """A member's shape and dtype, whether it is column-major, and its header's length."""
        with (
            as_corruption(self.path, f"{_name(info)!r} cannot be read"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # NumPy remarks on headers that Python 2 wrote.
            with self.archive.open(_unverified(info)) as member:
                start = io.BytesIO(member.read(_LONGEST_NPY_HEADER))
            shape, fortran, dtype = _HEADER_READERS[np.lib.format.read_magic(start)](start)
        return Shaped(parse_shape(self.path, _name(info), shape), dtype), fortran, start.tell()

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        self.file.seek(info.header_offset)
        return info.header_offset + 30 + sum(struct.unpack("<26xHH", self.file.read(30)))

    def _whole(self, info: zipfile.ZipInfo, array: Shaped, fortran: bool, skip: int) -> np.ndarray:
        """A member, flat and native. Only reading all of it verifies the zip's checksum."""
        if array.dtype.hasobject:
            raise FileFormatError(
                self.path, f"{_name(info)!r} holds pickled objects, which are never opened"
            )
        data = np.empty(array.nbytes, BYTE)
        with as_corruption(self.path, f"{_name(info)!r} cannot be read"):
            with self.archive.open(info) as member:
                member.read(skip)
                for start, stop in spans(0, data.size):
                    data.data[start:stop] = member.read(stop - start)
            whole = data.view(array.dtype).reshape(array.shape, order="F" if fortran else "C")
        return whole.astype(array.dtype.newbyteorder("="), order="C", copy=False).reshape(-1)


def write(
    path: Path, arrays: Mapping[str, ChunkedArray], metadata: Callable[[], Mapping[str, str]]
) -> None:
    """Writes an uncompressed archive, in which a part of an array can be found again."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            _write_member(archive, name, array)
        if metadata():
            text = np.frombuffer(json.dumps(dict(metadata())).encode(), BYTE)
            _write_member(archive, METADATA, ChunkedArray(text.shape, BYTE, [text]))


def _write_member(archive: zipfile.ZipFile, name: str, array: ChunkedArray) -> None:
    dtype = _UNTYPED if array.dtype == _BFLOAT16 else array.dtype
    info = zipfile.ZipInfo(f"{name}.npy")  # Undated, so that equal arrays give equal files.
    if dtype.isbuiltin == 2 or _name(info) != name.encode(errors="replace").decode():
        raise InputError(f"An npz file cannot hold {name!r}, of dtype {dtype}. Use .safetensors.")
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False}
    with archive.open(info, "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {**header, "shape": array.shape})
        for chunk in array.as_bytes():
            member.write(chunk.data)
