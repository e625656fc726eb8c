"""SparseProp's Adam step, timed for `benchmarks.sparse_step`. It needs `pip install sparseprop`.

Run as `python sparse_step_peer.py LAYERS WIDTH ROWS SPARSITY`; it prints the median milliseconds.
"""

import os
import statistics
import sys
import time

import torch
from sparseprop.modules import SparseLinear


def median_step(model: torch.nn.Module, x: torch.Tensor) -> float:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e3


def main() -> None:
    layers, width, rows = map(int, sys.argv[1:4])
    density = 1 - float(sys.argv[4])
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for _ in range(layers):
        weight = torch.randn(width, width) * (width * density) ** -0.5
        mask = torch.rand(width, width) < density
        model.extend([SparseLinear(weight * mask), torch.nn.Tanh()])
    x = torch.randn(rows, width)
    times = []
    for threads in {1, os.cpu_count() or 1}:
        torch.set_num_threads(threads)  # SparseProp shares PyTorch's OpenMP.
        times.append(median_step(model, x))
    print(min(times))


if __name__ == "__main__":
    main()
