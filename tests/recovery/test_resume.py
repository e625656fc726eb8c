"""`one_shot` and `distill` go on from saved steps, and end with the same bits."""

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.calibration import statistics
from jaxsparse.recovery import distill_loop
from jaxsparse.storage import saved_steps
from tests.recovery.test_distill import BATCHES, DENSE, distill, mlp, sgd_with_rates


def stop_after(monkeypatch, saves):
    """Makes that many further saves succeed, and the next one end the run."""
    left = iter(range(saves))
    write = saved_steps.write_step

    def write_or_stop(*args):
        if next(left, None) is None:
            monkeypatch.setattr(saved_steps, "write_step", write)
            raise KeyboardInterrupt
        write(*args)

    monkeypatch.setattr(saved_steps, "write_step", write_or_stop)


def test_one_shot_measures_only_the_layers_that_are_left(tmp_path, monkeypatch):
    def prune():
        with saved_steps.saving_steps(tmp_path):
            result = js.one_shot(mlp, DENSE, BATCHES, js.NM(2, 4))
        errors = [layer.error for layer in result.layers.values()]
        return jax.device_get((result.params, result.masks, errors))

    expected = prune()
    measured = []
    measure = statistics.measure
    monkeypatch.setattr(statistics, "measure", lambda *args: measured.append(1) or measure(*args))
    np.testing.assert_equal(prune(), expected)
    assert not measured
    max(tmp_path.iterdir()).unlink()
    np.testing.assert_equal(prune(), expected)
    assert len(measured) == len(BATCHES)


@pytest.mark.filterwarnings("ignore:distill skipped")
def test_distill_goes_on_midway(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_steps, "INTERIM_SECONDS", 0)
    monkeypatch.setattr(saved_steps, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(distill_loop, "_FEWEST_STEPS_BETWEEN_CHECKS", 1)
    batches = [*BATCHES, np.full_like(BATCHES[0], np.nan)]

    def train(folder):
        with saved_steps.saving_steps(folder):
            result = distill(batches=batches, steps=12)
        return jax.device_get((result.params, result.losses))

    expected = train(None)
    stop_after(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    stop_after(monkeypatch, 5)  # Too few for a run that starts again.
    with pytest.warns(RuntimeWarning, match="skipped 2 of 12 steps"):
        np.testing.assert_equal(train(tmp_path), expected)
    assert [path.suffix for path in tmp_path.iterdir()] == [".step"]


def test_a_resumed_distill_tells_which_step_it_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_steps, "INTERIM_SECONDS", 0)
    monkeypatch.setattr(saved_steps, "_WORK_PER_SAVE", 0)
    optimizer = sgd_with_rates(0.05, 50.0, lambda step: step == 3)

    def train():
        with saved_steps.saving_steps(tmp_path):
            return distill(steps=4, optimizer=optimizer, activations=0)

    stop_after(monkeypatch, 4)  # Just before the last update, which diverges.
    with pytest.raises(KeyboardInterrupt):
        train()
    for _ in ("from the interim value", "from the saved result"):
        with pytest.warns(RuntimeWarning, match="after 3 steps. Give more steps"):
            result = train()
        assert result.kept_step == 3
        assert repr(result).endswith("with the weights of step 3)")
