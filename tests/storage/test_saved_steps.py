"""Steps that are computed once, in whichever run gets that far."""

import stat
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.core.errors import InputError
from jaxsparse.storage.saved_steps import check_same, next_step, remove_steps, saving_steps


def run(folder, value, weights=1.0, name="first"):
    with saving_steps(folder):
        check_same("weights", {"w": np.array([weights])})
        return next_step(name).result(lambda: value)


def test_a_value_comes_back_bit_for_bit_and_its_zeros_take_little_room(tmp_path):
    mask = np.arange(80_000).reshape(200, 400) % 4 == 0
    arrays = [
        mask,
        np.float32(mask).T,
        np.array([-0.0, 0.0, np.nan]),
        jnp.array([0, 1.5], jnp.bfloat16),
        np.array(0, np.int32),
        np.zeros((0, 3), np.float16),
    ]
    others = {"z": 0.1, "a": [None, "text", 3, float("inf")]}
    run(tmp_path / "run", (arrays, others))
    found, found_others = run(tmp_path / "run", None)
    assert repr(found_others) == repr(others)
    for new, old in zip(found, arrays, strict=True):
        assert (new.dtype, new.shape, new.tobytes()) == (old.dtype, old.shape, old.tobytes())
    (file,) = (tmp_path / "run").iterdir()
    assert file.stat().st_size < 4 * mask.sum() + 2 * mask.size / 8 + 1000


def test_another_run_is_refused_and_the_first_can_still_go_on(tmp_path):
    run(tmp_path / "run", 1)
    with pytest.raises(ValueError, match=r"differs in its weights\. Repeat that run"):
        run(tmp_path / "run", 2, weights=2.0)
    with pytest.raises(ValueError, match="differs in its order of steps"):
        run(tmp_path / "run", 2, name="other")
    assert run(tmp_path / "run", 2) == 1
    assert run(None, 2) == 2


def test_steps_within_a_step_do_not_count(tmp_path):
    for attempt in (1, 2):
        with saving_steps(tmp_path / "run"):
            outer = next_step("outer").result(lambda: next_step("inner").result(lambda: 5))
            assert (outer, next_step("last").result(lambda n=attempt: n)) == (5, 1)


@pytest.mark.parametrize("kept", [0, 4, -1])
def test_a_damaged_step_is_refused(tmp_path, kept):
    run(tmp_path / "run", np.ones(4))
    (file,) = (tmp_path / "run").iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(js.FileFormatError, match=r"corrupted.* Remove .*run to start anew"):
        run(tmp_path / "run", None)


def test_the_folder_is_private_and_goes_with_what_a_kill_left(tmp_path):
    folder = tmp_path / "new" / "run"
    run(folder, 1)
    if sys.platform != "win32":
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
        assert modes == [0o700, 0o600]
    (folder / ".00001.step.0123456789ab.partial").write_bytes(b"half")
    remove_steps(folder)
    assert not folder.exists()


def test_what_is_not_progress_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match=r"notes\.txt is not that"):
            run(place, 1)
        with pytest.raises(ValueError, match=r"notes\.txt is not that"):
            remove_steps(place)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine."]


def test_a_refused_run_leaves_no_progress_of_its_own(tmp_path):
    def refused():
        with saving_steps(tmp_path / "run"):
            next_step("first").result(lambda: 1)
            raise InputError("The budget cannot be met.")

    with pytest.raises(InputError):
        refused()
    assert not (tmp_path / "run").exists()
    with saving_steps(tmp_path / "run"):
        next_step("first").result(lambda: 1)
    with pytest.raises(InputError):
        refused()
    assert (tmp_path / "run").exists()
