"""PyTorch's sparse Adagrad, timed for `benchmarks.embedding`. It needs no JAX.

Run as `python embedding_peer.py ROWS COLUMNS BATCH STEPS`; it prints the median milliseconds.
"""

import statistics
import sys
import time

import torch


def main() -> None:
    rows, columns, batch, steps = map(int, sys.argv[1:])
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    table = torch.nn.Parameter(torch.ones(rows, columns))
    optimizer = torch.optim.Adagrad([table], lr=0.1, eps=1e-4)
    values, times = torch.randn(batch, columns), []
    for _ in range(steps + 1):
        table.grad = torch.sparse_coo_tensor(torch.randint(rows, (1, batch)), values, table.shape)
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]) * 1e3)


if __name__ == "__main__":
    main()
