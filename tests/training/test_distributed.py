import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.training import two_processes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="Gloo often cannot resolve a Mac's own name")
def test_two_processes_train_as_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would take the loopback traffic, and a device count would change the mesh.
    unwanted = ("_proxy", "xla_flags", "jax_num_cpu_devices")
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith(unwanted)}
    outputs = [tmp_path / f"{rank}.npy" for rank in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.two_processes", address, str(rank), output],
            cwd=Path(__file__).parents[2],
            env=environment | {"JAX_PLATFORMS": "cpu"},
        )
        for rank, output in enumerate(outputs)
    ]
    try:
        expected = two_processes.train(two_processes.make_mesh(1))
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    weights, mask = expected
    assert mask.sum() == 32
    for output in outputs:
        np.testing.assert_allclose(np.load(output), [weights, mask], atol=1e-6)
