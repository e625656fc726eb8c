"""`only_if_faster`: what is decided by rule, and what by timing. No result rests on a clock."""

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.sparse import speed
from tests.sparse.products import normal, pruned

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere all is swapped"),
    pytest.mark.filterwarnings("ignore:No weight was made sparse"),
]

real_time_ratio = speed.time_ratio


@pytest.fixture
def trials(monkeypatch):
    """The workloads that were timed, on a CPU where a kept weight costs two dense ones."""
    workloads = []

    def time_ratio(mask, workload):
        workloads.append(workload)
        return 2 * mask.mean()

    monkeypatch.setattr(speed, "_measured", {})
    monkeypatch.setattr(speed, "time_ratio", time_ratio)
    return workloads


def reasons(params, rows, layer=lambda x, w: x @ w, **options):
    """Why each weight stays dense."""

    def fn(params, x):
        return [layer(x, weight) for weight in params]

    masks = {str(number): weight != 0 for number, weight in enumerate(params)}
    fast_fn, _ = js.accelerate(fn, params, masks, normal(rows, len(params[0])), **options)
    return [weight.reason for weight in fast_fn.report.weights.values()]


def test_like_layers_are_timed_once_and_a_tie_stays_dense(kernels, trials):
    params = [pruned(128, 128, density=density) for density in (0.25, 0.25, 0.5)]
    first, second, tie = reasons(params, 8)
    assert first is second is None
    assert tie == "it would be slower at this size and sparsity, for 8 rows"
    assert [(trial.rows, trial.model_bytes) for trial in trials] == [(8, 3 * 4 * 128 * 128)] * 2


def test_a_layer_that_would_be_slower_is_reported_as_dense(kernels, trials):
    params = {"w": pruned(128, 128, density=0.75)}
    masks = {"w": params["w"] != 0}
    fast_fn, _ = js.accelerate(lambda params, x: x @ params["w"], params, masks, normal(8, 128))
    weight = fast_fn.report.weights["w"]
    assert "would be slower" in weight.reason
    assert weight.format == "dense"
    assert weight.nbytes == weight.dense_nbytes == 4 * 128 * 128


def test_outputs_that_the_model_does_not_read_count_against_the_kernels(kernels, trials):
    (reason,) = reasons([pruned(128, 128, density=0.25)], 8, lambda x, w: x @ w[:, :32])
    assert "would be slower" in reason


def test_clear_cases_are_not_timed(kernels, trials):
    assert reasons([pruned(1024, 1024, density=0.05)], 8) == [None]
    assert "would be slower" in reasons([pruned(16, 16, density=0.05)], 8)[0]
    assert not trials


@pytest.mark.parametrize(("density", "rows"), [(0.3, 1), (0.05, 32)])
def test_plain_jax_that_unpacks_stays_dense(density, rows, trials):
    (reason,) = reasons([pruned(512, 512, density=density)], rows, implementation="xla")
    assert "slower in plain JAX" in reason


def test_blocks_in_plain_jax_are_timed(trials):
    blocks = np.kron(np.eye(4, dtype=np.float32), normal(32, 32))
    assert reasons([blocks], 64, implementation="xla") == [None]
    assert len(trials) == 1


def test_several_processes_never_time(kernels, trials, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert "could disagree" in reasons([pruned(128, 128, density=0.25)], 8)[0]
    assert not trials


@pytest.mark.parametrize(("x_dtype", "flipped"), [("float32", False), ("bfloat16", True)])
def test_a_real_trial_runs(x_dtype, flipped, kernels):
    workload = speed.Workload(
        rows=3,
        x_dtype=np.dtype(x_dtype),
        dtype=np.dtype("int8"),
        outputs_first=flipped,
        on_the_left=flipped,
        wanted=1,
        model_bytes=20_000,
        implementation=None,
    )
    assert 0 < real_time_ratio(pruned(40, 70, density=0.5) != 0, workload) < np.inf
