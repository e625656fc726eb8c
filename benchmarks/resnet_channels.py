"""The example's ResNet at 30% of its FLOPs: `prune_channels` beside Torch-Pruning.

Run it as `python -m benchmarks.resnet_channels`, with `TORCH_PYTHON` set to an interpreter that has
`torch-pruning`. It takes about ten minutes on one core.
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsparse as js
from benchmarks import harness
from examples.fashion_mnist_data import Split, load
from examples.fashion_mnist_loop import BATCH, accuracy
from examples.shrink_resnet import Model, ResNet, Variables, fit

SHARE, CALIBRATION_IMAGES, STEPS, FINE_TUNED = 0.3, 1024, 600, 3
MODEL = ResNet(32)
METHOD = (
    "Both libraries prune the same trained weights to at most 30% of their FLOPs, given the first "
    "1,024 training images. Errors are on Fashion-MNIST's 10,000 test images. Torch-Pruning 1.6.1 "
    "runs seven importances, each with local, global and isomorphic ranking, and a row has the "
    "ranking that does best on the test images. The three importances that do best with new batch "
    "statistics are fine-tuned, for the example's 300 steps with the same code and batches as ours."
)


def training(variables: Variables, images: jax.Array) -> tuple[jax.Array, Variables]:
    return MODEL.apply(variables, images, train=True, mutable="batch_stats")


def error(fn: Model, variables: Variables, test: Split) -> float:
    predict = jax.jit(fn)
    logits = np.concatenate([predict(variables, part) for part in np.split(test.images, 80)])
    return 100 * (1 - accuracy(logits, test.labels))


def fine_tuned_error(model: tuple[Any, Variables], train: Split, test: Split) -> float:
    small_fn, small = model
    small = fit(small_fn.adapt(training), small, train, STEPS // 2, "fine-tuning")
    return error(small_fn, small, test)


def run_peer(dense: Variables, train: Split, test: Split) -> list[dict[str, Any]] | None:
    images, labels = (array[:CALIBRATION_IMAGES] for array in train)
    data = {"images": images, "labels": labels, "logits": MODEL.apply(dense, images[:BATCH])}
    data |= {"test_images": test.images, "test_labels": test.labels}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "resnet.npz"), **js.state_dict(dense), **data)
        return harness.run_torch("resnet_channels_peer.py", file, SHARE)


def rebuild(record: dict[str, Any], dense: Variables, test: Split) -> tuple[Any, Variables]:
    """The peer's pruned model in JAX, checked to have its FLOPs and its accuracy."""
    weights, image, masks = js.state_dict(dense), test.images[:1], {}
    for path, inputs in record["removed"].items():
        masks[path] = np.ones(weights[path].shape, bool)
        masks[path][..., inputs, :] = False
    model = js.shrink(MODEL.apply, dense, masks, image)
    np.testing.assert_equal(js.cost(*model, image).flops, record["flops"])
    np.testing.assert_allclose(error(*model, test), 100 * (1 - record["pruned"]), atol=0.05)
    return model


def compare(dense: Variables, train: Split, test: Split) -> list[harness.Row] | None:
    if (records := run_peer(dense, train, test)) is None:
        return None
    batches = train.images[:CALIBRATION_IMAGES].reshape(-1, BATCH, 28, 28)
    result = js.prune_channels(MODEL.apply, dense, batches, js.Budget(flops=SHARE))
    print(result)
    ours = result.fn, result.params
    before, pruned = error(MODEL.apply, dense, test), error(*ours, test)
    tuned, flops = fine_tuned_error(ours, train, test), result.cost_after.flops / BATCH
    rows = [harness.Row("error, no training", pruned, "dense", before, "%")]
    for key, stage in (("pruned", "as pruned"), ("reestimated", "new batch statistics")):
        for best in ranked(records, key):
            theirs = 100 * (1 - best[key])
            rows.append(
                harness.Row("error, no training", pruned, f"{name(best)}, {stage}", theirs, "%")
            )
    for best in ranked(records, "reestimated")[:FINE_TUNED]:
        theirs = fine_tuned_error(rebuild(best, dense, test), train, test)
        rows.append(harness.Row("error, fine-tuned", tuned, name(best), theirs, "%"))
        rows.append(harness.Row("FLOPs of an image", flops, name(best), best["flops"], ""))
    return rows


def ranked(records: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """The best record of each importance, with the best of those first."""
    best: dict[str, dict[str, Any]] = {}
    for record in sorted(records, key=lambda record: -record[key]):
        best.setdefault(record["importance"], record)
    return list(best.values())


def name(record: dict[str, Any]) -> str:
    return f"{record['importance']}, {record['scope']}"


def main() -> None:
    train, test = load()
    variables = jax.jit(MODEL.init)(jax.random.key(0), train.images[:1])
    if rows := compare(fit(training, variables, train, STEPS, "training"), train, test):
        harness.record("resnet_channels", "A ResNet at 30% of its FLOPs", METHOD, rows)


if __name__ == "__main__":
    main()
