import pytest

from jaxsparse.storage import compression, manifest, streams, tiles
from tests.storage.helpers import KINDS


@pytest.fixture(params=KINDS)
def store(request, tmp_path):
    return tmp_path / f"masks.{request.param}"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes tiny arrays span many slabs, blocks, runs and tiles, as large ones do."""
    monkeypatch.setattr(streams, "SLAB", 64)
    monkeypatch.setattr(manifest, "BLOCK", 16)
    monkeypatch.setattr(compression, "_RUN", 3)
    monkeypatch.setattr(tiles, "TILE", 64)
    monkeypatch.setattr(tiles, "BAND", 256)
