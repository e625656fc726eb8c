"""Timing several models in turn, so that a busy machine slows them alike."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxsparse.core.progress import Advance, no_progress

_ENOUGH_SECONDS = 2.0
_MOST_ROUNDS = 5


class Timed(NamedTuple):
    """The result of each of a model's calls, and the sum of their best times."""

    results: list[Any]
    seconds: float


def time_in_turn(
    calls: Mapping[str, Sequence[Callable[[], Any]]], advance: Advance = no_progress
) -> dict[str, Timed]:
    """Runs each model's first call, then each one's second, and so on. They must be compiled.

    If that is soon done, it is repeated, since a short time is a noisy one.
    """
    results: dict[str, list[Any]] = {name: [] for name in calls}
    best = {name: [float("inf")] * len(each) for name, each in calls.items()}
    turns = list(itertools.product(range(max(map(len, calls.values()))), calls))
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for repeat in range(_MOST_ROUNDS):
        for index, name in turns:
            if index >= len(calls[name]):
                continue
            start = time.perf_counter()
            result = jax.device_get(calls[name][index]())
            best[name][index] = min(best[name][index], time.perf_counter() - start)
            if repeat == 0:
                results[name].append(result)
                advance()
        if time.perf_counter() > deadline:
            break
    return {name: Timed(results[name], sum(best[name])) for name in calls}


def device_name() -> str:
    """Where JAX runs, such as "the CPU" or "NVIDIA H100"."""
    device = jax.local_devices()[0]
    return "the CPU" if device.platform == "cpu" else device.device_kind
