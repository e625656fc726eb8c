"""PyTorch's pruning, timed for `benchmarks.torch_pruning` and `first_call`. It needs no JAX.

Run as `python torch_pruning_peer.py SHAPES SPARSITY ROUNDS METHOD...`, with the shapes in JSON. It
prints the median milliseconds of each method as JSON.
"""

import json
import statistics
import sys
import time

import torch
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune


def layerwise(model: torch.nn.Sequential, sparsity: float) -> None:
    for layer in model:
        prune.l1_unstructured(layer, "weight", sparsity)


def globally(model: torch.nn.Sequential, sparsity: float) -> None:
    weights = [(layer, "weight") for layer in model]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=sparsity)


def two_of_four(model: torch.nn.Sequential, _: float) -> None:
    sparsifier = WeightNormSparsifier(1.0, sparse_block_shape=(1, 4), zeros_per_block=2)
    sparsifier.prepare(model, [{"tensor_fqn": f"{index}.weight"} for index in range(len(model))])
    sparsifier.step()
    sparsifier.squash_mask()


def layer(outputs: int, inputs: int, *window: int) -> torch.nn.Module:
    if window:
        return torch.nn.Conv2d(inputs, outputs, window, bias=False)
    return torch.nn.Linear(inputs, outputs, bias=False)


def milliseconds(method: str, shapes: list[list[int]], sparsity: float) -> float:
    model = torch.nn.Sequential(*(layer(*shape) for shape in shapes))
    start = time.perf_counter()
    globals()[method](model, sparsity)
    elapsed = time.perf_counter() - start
    zeros = torch.cat([each.weight.ravel() == 0 for each in model])
    assert abs(zeros.float().mean() - sparsity) < 1e-3
    return elapsed * 1e3


if __name__ == "__main__":
    shapes, sparsity, rounds = map(json.loads, sys.argv[1:4])
    times = [[milliseconds(name, shapes, sparsity) for _ in range(rounds)] for name in sys.argv[4:]]
    print(json.dumps(list(map(statistics.median, times))))
