"""An independent Adagrad in float64 NumPy, one id at a time, and a driver for the real one."""

import jax
import numpy as np

import jaxsparse as js


class NumpyAdagrad:
    def __init__(
        self,
        weight,
        learning_rate,
        *,
        mask=None,
        eps=1e-4,
        decay=1.0,
        row_wise=False,
        dedup="sum",
        lars=None,
        weight_decay=0.0,
        initial_accumulator_value=0.0,
    ):
        self.w = weight.astype(np.float64)
        shape = (len(weight),) + (1,) * (weight.ndim - 1) if row_wise else weight.shape
        self.h = np.full(shape, initial_accumulator_value)
        self.keep = np.broadcast_to(True if mask is None else mask, weight.shape)
        self.rate, self.eps, self.decay, self.lars = learning_rate, eps, decay, lars
        self.row_wise, self.dedup, self.weight_decay = row_wise, dedup, weight_decay

    def prune(self):
        self.w[~self.keep] = 0
        if not self.row_wise:
            self.h[~self.keep] = 0

    def dense(self, grad):
        rate = self.rate
        if self.lars is not None and np.linalg.norm(self.w) > 0:
            rate = rate / (np.linalg.norm(grad) / np.linalg.norm(self.w) + self.lars)
        g = grad + self.weight_decay * self.w
        self.h = self.decay * self.h + g**2
        self.effective_rate = rate / (np.sqrt(self.h) + self.eps)
        self.w -= self.effective_rate * g
        self.prune()

    def rows(self, ids, values):
        self.prune()
        pairs = zip(ids.ravel(), values.reshape(ids.size, *self.w.shape[1:]), strict=True)
        pairs = [(i, g.astype(np.float64)) for i, g in pairs if 0 <= i < len(self.w)]
        if self.dedup is not None:
            merge = getattr(np, self.dedup)
            pairs = [(i, merge([g for j, g in pairs if j == i], axis=0)) for i in dict(pairs)]
        for i, g in pairs:
            g = g + self.weight_decay * self.w[i]
            self.h[i] += np.mean(g**2) if self.row_wise else g**2
            self.w[i] -= self.rate * g / (np.sqrt(self.h[i]) + self.eps)
            self.prune()


def make_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return js.embedding.apply_updates(params, updates), state

    return step


def train(tx, params, stacked_grads):
    """The params and the state after each step, from one compiled program."""

    def body(carry, grads):
        carry = make_step(tx)(*carry, grads)
        return carry, carry

    run = jax.jit(lambda params, grads: jax.lax.scan(body, (params, tx.init(params)), grads)[1])
    return jax.device_get(run(params, stacked_grads))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_positive_zeros(array):
    assert array.size
    assert not np.ascontiguousarray(array).view(np.uint8).any()
