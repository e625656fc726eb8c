"""The search for an order of inputs that suits 2:4: its result and its time."""

import time

import numpy as np

import jaxsparse as js
from benchmarks import harness
from benchmarks.harness import Row

# The sums that NVIDIA apex publishes for its test matrix, with its default and its best search.
APEX = {"apex's default search, published": 2919.758, "apex's best, published": 2921.947}


def kept(scores: np.ndarray) -> float:
    return float(np.sort(scores.reshape(-1, 4, scores.shape[1]), axis=1)[:, 2:].sum())


def search(name: str, scores: np.ndarray, others: dict[str, float]) -> list[Row]:
    start = time.perf_counter()
    order = np.asarray(js.find_permutation(scores, js.NM(2, 4)))
    seconds = time.perf_counter() - start
    total, ours = float(scores.sum()), kept(scores[order])
    print(f"{name}: 2:4 keeps {kept(scores):.3f} before and {ours:.3f} after")
    return [
        Row(f"{name}, time", seconds, unit="s"),
        *(
            Row(f"{name}, pruned", total - ours, other, total - theirs, "in magnitude")
            for other, theirs in {"no permutation": kept(scores), **others}.items()
        ),
    ]


def main() -> None:
    large = np.abs(np.random.RandomState(1).randn(768, 3072))
    harness.record(
        "permutation",
        "Reordering inputs for 2:4",
        "`find_permutation` with its defaults, one call, compilation included. The small matrix "
        "is apex's test case, `np.random.RandomState(1).rand(128, 64).T`; the large ones hold the "
        "magnitudes of normal samples. Shapes are inputs × outputs.",
        [
            *search("64×128", np.random.RandomState(1).rand(128, 64).T, APEX),
            *search("768×3072", large, {}),
            *search("3072×768", large.T, {}),
        ],
    )


if __name__ == "__main__":
    main()
