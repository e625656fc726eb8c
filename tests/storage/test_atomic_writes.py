import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxsparse as js
from tests.storage.helpers import KINDS, assert_same, random_mask

OLD = {"w": random_mask((8, 8))}

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")

# The limit on a file's size stands in for a full disk. At the limit a write fails, or, with the
# signal's default action, the process is killed in the middle of it.
WRITER = """
import pathlib, resource, signal, sys
import numpy as np
import jaxsparse as js

folder, mask = pathlib.Path(sys.argv[1]), np.ones(2**22, bool)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for path in sorted(folder.iterdir()):
    try:
        if path.stem == "model":
            js.save(path, {"w": mask.astype("f2")}, {"w": mask})
        else:
            js.save_masks(path, {"w": mask})
    except OSError as error:
        print(error.filename, len(list(folder.iterdir())), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
js.save_masks(folder / "masks.sqlite", {"w": mask})
"""


@posix_only
def test_the_old_file_outlives_a_full_disk_and_a_kill(tmp_path, file):
    stores = [tmp_path / f"masks.{kind}" for kind in KINDS]
    for store in stores:
        js.save_masks(store, OLD)
    js.save(file, {"w": OLD["w"].astype("f4")}, OLD)
    (tmp_path / "masks.sqlite").chmod(0o600)
    before = {path: path.read_bytes() for path in sorted([*stores, file])}
    command = [sys.executable, "-B", "-c", WRITER, str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == -signal.SIGXFSZ, result.stderr
    assert result.stdout.splitlines() == [f"{path} 4" for path in before]
    assert {path: path.read_bytes() for path in before} == before
    (draft,) = tmp_path.glob(".*.partial")
    assert (draft.stat().st_size > 0, draft.stat().st_mode & 0o777) == (True, 0o600)
    assert_same(js.load_masks(tmp_path / "masks.sqlite"), OLD)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_while_flushing(store, monkeypatch, error):
    def fail(descriptor):
        raise error

    js.save_masks(store, OLD)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        js.save_masks(store, {"new": np.ones(3, bool)})
    assert_same(js.load_masks(store), OLD)
    assert list(store.parent.iterdir()) == [store]


@posix_only
def test_links_and_permissions_stay(store):
    js.save_masks(store, {})
    store.chmod(0o640)
    link = store.with_stem("link")
    link.symlink_to(store)
    js.save_masks(link, OLD)
    assert link.is_symlink()
    assert store.stat().st_mode & 0o777 == 0o640
    assert_same(js.load_masks(store), OLD)


@posix_only
def test_only_files_are_replaced(store):
    with pytest.raises(FileNotFoundError, match=f"absent/{store.name}"):
        js.save_masks(store.parent / "absent" / store.name, OLD)
    store.mkdir()
    with pytest.raises(IsADirectoryError):
        js.save_masks(store, OLD)
    store.rmdir()
    store.symlink_to(store.name)
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        js.save_masks(store, OLD)
    store.unlink()
    os.mkfifo(store)
    with pytest.raises(OSError, match="ordinary file"):
        js.save_masks(store, OLD)
