"""Fashion-MNIST as NumPy arrays, from a folder or else downloaded once.

The data is Zalando Research's (Xiao, Rasul and Vollgraf, 2017), under the MIT licence.
"""

import gzip
import http.client
import math
import os
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


class DataError(Exception):
    """The data is missing or damaged."""


class Split(NamedTuple):
    images: np.ndarray
    """float32 of shape (n, 28, 28), in [0, 1]."""
    labels: np.ndarray
    """int32 of shape (n,), from 0 to 9."""


def load(folder: Path | str | None = None, *, url: str = URL) -> tuple[Split, Split]:
    """Returns the training split and the test split.

    Args:
        folder: Holds the four `.gz` files; those that it lacks are downloaded into it. By default
            that of Debian's `dataset-fashion-mnist` or, without it, one in the user's cache.
        url: Where to download from.

    Raises:
        DataError: A file is damaged, or is missing and cannot be downloaded.
    """
    folder = _default_folder() if folder is None else Path(folder)
    for name in FILES:
        if not (folder / name).exists():
            _download(f"{url}/{name}", folder / name)
    images, labels, test_images, test_labels = (_read(folder / name) for name in FILES)
    return _split(images, labels), _split(test_images, test_labels)


def _default_folder() -> Path:
    if all((DEBIAN_FOLDER / name).exists() for name in FILES):
        return DEBIAN_FOLDER
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fashion-mnist"


def _download(url: str, path: Path) -> None:
    print(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
        _decode(content)  # An error page must not be kept as data.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        partial.write_bytes(content)
        partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(
            f"{path} does not exist, and downloading {url} failed: {error}. Install the data with "
            f"`apt install dataset-fashion-mnist`, or put {', '.join(FILES)} in {path.parent}."
        ) from error


def _read(path: Path) -> np.ndarray:
    try:
        return _decode(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path} is damaged: {error}. Delete it to download it again.") from error


def _decode(compressed: bytes) -> np.ndarray:
    """Reads gzipped IDX: 0, 0, 8 for bytes, the rank, big-endian sizes, and then the values."""
    try:
        content = gzip.decompress(compressed)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"not a whole gzip file ({error})") from error
    if len(content) < 4 or content[:3] != b"\0\0\x08":
        raise ValueError("not an IDX file of bytes")
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4).tolist()
    return np.frombuffer(content, np.uint8, math.prod(shape), offset=4 + 4 * rank).reshape(shape)


def _split(images: np.ndarray, labels: np.ndarray) -> Split:
    if len(images) != len(labels):
        raise DataError(f"{len(images)} images have {len(labels)} labels: the files are mixed up.")
    return Split(images / np.float32(255), labels.astype(np.int32))
