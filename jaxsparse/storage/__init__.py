"""Mask stores and compressed checkpoints."""

from jaxsparse.storage.checkpoints import load, save
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.mask_stores import list_masks, load_masks, save_masks
from jaxsparse.storage.sparse_arrays import to_bcoo, to_bcsr

__all__ = [
    "FileFormatError",
    "list_masks",
    "load",
    "load_masks",
    "save",
    "save_masks",
    "to_bcoo",
    "to_bcsr",
]
