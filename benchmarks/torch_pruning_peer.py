"""PyTorch's pruning, timed for `benchmarks.torch_pruning`. It needs no JAX.

Run as `python torch_pruning_peer.py LAYERS WIDTH`; it prints median milliseconds as JSON.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune


def layerwise(model: torch.nn.Sequential) -> None:
    for layer in model:
        prune.l1_unstructured(layer, "weight", 0.5)


def globally(model: torch.nn.Sequential) -> None:
    weights = [(layer, "weight") for layer in model]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=0.5)


def two_of_four(model: torch.nn.Sequential) -> None:
    sparsifier = WeightNormSparsifier(1.0, sparse_block_shape=(1, 4), zeros_per_block=2)
    sparsifier.prepare(model, [{"tensor_fqn": f"{index}.weight"} for index in range(len(model))])
    sparsifier.step()
    sparsifier.squash_mask()


def milliseconds(method: Callable[[torch.nn.Sequential], None], layers: int, width: int) -> float:
    times = []
    for _ in range(3):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width, False) for _ in range(layers)))
        start = time.perf_counter()
        method(model)
        times.append(time.perf_counter() - start)
        assert sum(int(layer.weight.count_nonzero()) for layer in model) <= layers * width**2 / 2
    return statistics.median(times) * 1e3


if __name__ == "__main__":
    methods = (layerwise, globally, two_of_four)
    print(json.dumps([milliseconds(method, *map(int, sys.argv[1:])) for method in methods]))
