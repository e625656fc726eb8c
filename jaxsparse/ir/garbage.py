"""Keeping Python's cycle collector from making the analysis of deep models superlinear."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Postpones the search for reference cycles until the block or decorated function ends.

    Tracing makes several objects for each operation, and all of them stay alive. The collector
    would scan them again and again and free nothing: a quarter of the time at 37,000 operations.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
