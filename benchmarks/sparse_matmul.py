"""Sparse matmuls against XLA's dense one, JAX's BCSR and MKL's CSR, by sparsity and rows.

MKL is left out unless `sparse-dot-mkl` and `mkl` are installed, with MKL_RT set to the path of
libmkl_rt.
"""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import scipy.sparse
from jax.experimental import sparse as jax_sparse

import jaxsparse as js
from benchmarks import harness
from jaxsparse.sparse.cpu import library

SIZE, LAYERS = 4096, 6
ROWS = (1, 8, 64, 256)
SPARSITIES = {"50%": 0.5, "2:4": 0.5, "70%": 0.7, "90%": 0.9, "98%": 0.98}
OURS, FULL = "jaxsparse", "jaxsparse, full mask"
DENSE = "XLA, dense float32"

METHOD = f"""\
Six float32 layers of {SIZE}×{SIZE} in one jitted chain, so that they do not fit the cache, with \
random masks. Times are for one layer: the median of seven runs, in turns with the dense matmul, \
which is the faster of `x @ w` and, with the weight stored transposed, `(w @ x.T).T`. \
Packing is `js.to_sparse` of all the matrices of a model of SmolLM2-135M's shapes, at 50%. \
The `accelerate` rows time a whole jitted ReLU network, as it comes from the default \
`only_if_faster=True`. Where that kept it dense, the next row is with `False`."""


@dataclasses.dataclass(frozen=True)
class Network:
    """A ReLU network of square layers, for `accelerate` to decide on."""

    layers: int
    width: int
    sparsity: float
    rows: int
    on_the_left: bool = False
    block: int = 1
    implementation: Any = None

    def __call__(self, weights: list[Any], x: jax.Array) -> jax.Array:
        for weight in weights:
            x = jax.nn.relu((weight @ x.T).T if self.on_the_left else x @ weight)
        return x

    def __str__(self) -> str:
        parts = [f"{self.layers} layers of {self.width}", f"{self.sparsity:.0%}"]
        if self.block > 1:
            parts[-1] += f" in {self.block}×{self.block} blocks"
        parts.append(f"{self.rows} row{'s' * (self.rows > 1)}")
        if self.on_the_left:
            parts.append("`w @ x.T`")
        if self.implementation == "xla":
            parts.append("plain JAX")
        return ", ".join(parts)


NETWORKS = (
    Network(4, 128, 0.8, 1),
    Network(4, 512, 0.5, 1),
    Network(4, 512, 0.5, 16),
    Network(4, 512, 0.9, 8),
    Network(8, 2048, 0.5, 8),
    Network(8, 2048, 0.5, 8, on_the_left=True),
    Network(8, 2048, 0.5, 16, on_the_left=True),
    Network(4, 512, 0.6, 32, implementation="xla"),
    Network(4, 2048, 0.75, 256, block=128, implementation="xla"),
)


def chain(matmul: Callable[[Any, Any], Any]) -> Callable[[Any, list], Any]:
    return lambda x, weights: functools.reduce(matmul, weights, x)


dense_chain = jax.jit(chain(jax.numpy.matmul))
sparse_chain = jax.jit(chain(js.sparse_matmul))
# The weight on the left, and x transposed. That suits CSR, and XLA's dense matmul of few rows.
left_chain = jax.jit(chain(lambda x, weight: weight @ x))


def random_mask(case: str, random: np.random.Generator) -> np.ndarray:
    """A mask as (outputs, inputs)."""
    if case != "2:4":
        return random.random((SIZE, SIZE), np.float32) >= SPARSITIES[case]
    groups = np.array([group for group in np.ndindex(2, 2, 2, 2) if sum(group) == 2], bool)
    return groups[random.integers(len(groups), size=SIZE * SIZE // 4)].reshape(SIZE, SIZE)


def pack(weight: np.ndarray, mask: np.ndarray) -> js.SparseWeight:
    return js.to_sparse(weight, mask, layout=js.Layout(inputs=1, outputs=0))


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, JAXSPARSE_INSTRUCTION_SET=name):
        library.configure()
        yield
    library.configure()


def on_avx2(x: jax.Array, weights: list[js.SparseWeight]) -> None:
    with instruction_set("avx2"):
        sparse_chain(x, weights).block_until_ready()


def peers(matrices: list[scipy.sparse.csr_array]) -> dict[str, Callable[[np.ndarray], Any]]:
    """Each peer's chain, as a function of x transposed."""
    bcsr = list(map(jax_sparse.BCSR.from_scipy_sparse, matrices))
    found: dict[str, Any] = {"JAX BCSR": lambda x: left_chain(x, bcsr)}
    try:
        from sparse_dot_mkl import dot_matmul_mkl
    except ImportError as error:
        print(f"MKL is left out: {error}")
    else:
        found["MKL CSR"] = lambda x: chain(lambda x, w: dot_matmul_mkl(w, x))(x, matrices)
    return found


def measure() -> list[harness.Row]:
    """Ours beside each contender, for each sparsity and number of rows, and the bytes."""
    random = np.random.default_rng(0)
    weights = [random.standard_normal((SIZE, SIZE), np.float32) / SIZE**0.5 for _ in range(LAYERS)]
    dense = [jax.numpy.array(weight.T) for weight in weights]
    by_output = list(map(jax.numpy.array, weights))
    full = [pack(weight, np.ones(weight.shape, bool)) for weight in weights]
    has_avx2_too = jax.default_backend() == "cpu" and "avx2" in library.instruction_sets()[1:]
    found = []
    for case in SPARSITIES:
        masks = [random_mask(case, random) for _ in weights]
        packed = list(map(pack, weights, masks))
        others = peers([scipy.sparse.csr_array(w * m) for w, m in zip(weights, masks, strict=True)])
        megabytes = packed[0].nbytes / 1e6, DENSE, dense[0].nbytes / 1e6
        found.append(harness.Row(f"Bytes, {case}", *megabytes, "MB"))
        # The short runs come last: for a moment after much memory is freed, everything is slower.
        for rows in reversed(ROWS):
            x = jax.numpy.asarray(random.standard_normal((rows, SIZE), np.float32))
            contenders = {
                DENSE: functools.partial(dense_chain, x, dense),
                "transposed": functools.partial(left_chain, x.T, by_output),
                OURS: functools.partial(sparse_chain, x, packed),
            }
            if has_avx2_too:
                contenders[f"{OURS}, AVX2"] = functools.partial(on_avx2, x, packed)
            if case == "50%":
                contenders[FULL] = functools.partial(sparse_chain, x, full)
            times = dict(zip(contenders, harness.race(*contenders.values(), rounds=7), strict=True))
            times[DENSE] = min(times[DENSE], times.pop("transposed"))
            # Apart from the rest, since MKL's threads keep the cores busy for a while afterwards.
            transposed = np.ascontiguousarray(x.T)
            for name, peer in others.items() if case != "2:4" else ():
                if rows == 8:
                    ours, theirs = np.asarray(contenders[OURS]()), np.asarray(peer(transposed)).T
                    np.testing.assert_allclose(ours, theirs, atol=1e-2 * abs(theirs).max())
                runs = 1 if rows * (1 - SPARSITIES[case]) > 16 else 5  # One takes seconds.
                run = functools.partial(peer, transposed)
                # Like ours, a peer finds the cache full of the dense weights.
                fill_cache = functools.partial(dense_chain, x[:1], dense)
                _, times[name] = harness.race(fill_cache, run, rounds=runs)
            time.sleep(0.25)
            ours_ms = times.pop(OURS) / LAYERS
            for name, total in times.items():
                found.append(harness.Row(f"Batch {rows}, {case}", ours_ms, name, total / LAYERS))
    return found


def packing() -> Iterator[harness.Row]:
    block = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
    random = np.random.default_rng(0)
    weights = [random.standard_normal(shape, np.float32) for shape in 30 * block + [(576, 49152)]]
    masks = [abs(weight) > 0.6745 for weight in weights]  # The median.
    for dtype in ("float32", "int8"):
        each = functools.partial(js.to_sparse, dtype=dtype)
        seconds = harness.once(lambda each=each: list(map(each, weights, masks))) / 1e3
        yield harness.Row(f"Packing 134 million weights, {dtype}", seconds, unit="s")


def decisions(network: Network) -> Iterator[harness.Row]:
    """The time of a network after `accelerate`, against its time before."""
    random = np.random.default_rng(0)
    side = network.width // network.block
    kept = random.random((side, side)).argsort(0) >= network.sparsity * side
    mask = np.kron(kept, np.ones((network.block, network.block), bool))
    weight = random.standard_normal(mask.shape, np.float32) * mask * 2 / network.width**0.5
    params = [jax.numpy.array(weight) for _ in range(network.layers)]
    masks = dict.fromkeys(js.paths(params), mask)
    x = jax.numpy.array(random.standard_normal((network.rows, network.width), np.float32))
    accelerate = functools.partial(js.accelerate, implementation=network.implementation)
    with warnings.catch_warnings(action="ignore", category=js.RewriteWarning):
        fast_fn, fast = accelerate(network, params, masks, x)
    if isinstance(fast[0], js.SparseWeight):
        forms = {f"`accelerate`, {network}: swapped": (fast_fn, fast)}
    else:
        forms = {
            f"`accelerate`, {network}: kept dense": (fast_fn, fast),
            "… if swapped": accelerate(network, params, masks, x, only_if_faster=False),
        }
    calls = max(2**26 // (network.layers * weight.size * network.rows), 1)

    def repeat(fn: Callable[..., jax.Array], weights: list[Any]) -> None:
        for _ in range(calls):
            fn(weights, x).block_until_ready()

    pairs = [(network, params), *forms.values()]
    runs = [functools.partial(repeat, jax.jit(fn), weights) for fn, weights in pairs]
    dense, *times = harness.race(*runs, rounds=15)
    for case, total in zip(forms, times, strict=True):
        yield harness.Row(case, total / calls, DENSE, dense / calls)


def main() -> None:
    rows = [*measure(), *packing()]
    for network in NETWORKS:
        rows += decisions(network)
    harness.record("sparse_matmul", "Sparse matmul", METHOD, rows)


if __name__ == "__main__":
    main()
