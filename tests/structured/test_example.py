import numpy as np
import pytest

from examples import shrink_resnet
from examples.fashion_mnist_data import Split


@pytest.mark.slow
def test_the_example_shrinks_and_recovers(monkeypatch, capsys):
    labels = np.arange(128, dtype=np.int32) % 2
    images = (
        np.random.default_rng(0).random((128, 4, 4), np.float32)
        + 2 * np.float32(labels)[:, None, None]
    )
    monkeypatch.setattr(shrink_resnet, "load", lambda folder: (Split(images, labels),) * 2)
    results = shrink_resnet.main(["--steps", "160", "--width", "4"])
    assert results["shrunk"].accuracy == results["masked"].accuracy
    assert results["shrunk"].size < 0.4 * results["dense"].size
    assert results["batch norm folded"].accuracy == results["fine-tuned"].accuracy > 0.9
    assert "Latency" in capsys.readouterr().out


def test_it_refuses_too_few_steps(capsys):
    with pytest.raises(SystemExit):
        shrink_resnet.main(["--steps", "1"])
    assert "at least 2" in capsys.readouterr().err
