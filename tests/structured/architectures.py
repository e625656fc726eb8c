"""Seeded random networks on `(batch, length, channels)`, in plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ACTIVATIONS = [jax.nn.relu, jax.nn.gelu, jax.nn.sigmoid, jnp.tanh, jax.nn.softplus, jnp.cos]


class Builder:
    """Draws layers. Each method adds weights, and returns a function `(params, x) -> y`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.params = {}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def new(self, name, *shape):
        layer = f"{'Conv' if len(shape) > 2 else 'Dense'}_{len(self.params)}"
        scale = np.sqrt(np.prod(shape[:-1])) if len(shape) > 1 else 2
        self.params[layer] = {name: (self.rng.normal(size=shape) / scale).astype(np.float32)}
        return lambda p: p[layer][name]

    def dense(self, n, m):
        kernel, bias, act = self.new("kernel", n, m), self.new("bias", m), self.pick(ACTIVATIONS)
        if self.rng.random() < 0.3:
            return lambda p, x: act(x @ kernel(p))
        return lambda p, x: act(x @ kernel(p) + bias(p))

    def conv(self, n, m):
        groups = self.pick([1, 2, 4, n if m % n == 0 else 2])
        kernel = self.new("kernel", 3, n // groups, m)
        layout = ("NWC", "WIO", "NWC")
        return lambda p, x: lax.conv_general_dilated(
            x, kernel(p), (1,), "SAME", None, None, layout, groups
        )

    def gated(self, n, m):
        both = self.new("kernel", n, 2 * m)
        halves = self.pick(
            [
                lambda h: jnp.split(h, 2, -1),
                lambda h: (h[..., :m], h[..., m:]),
                lambda h: jnp.unstack(h.reshape(*h.shape[:-1], m, 2), axis=-1),
            ]
        )

        def layer(p, x):
            gate, value = halves(x @ both(p))
            return jax.nn.silu(gate) * value

        return layer

    def attention(self, n, m):
        heads, shared = m // 2, self.pick([1, 2])
        q, k, v = (self.dense(n, width) for width in (m, m // shared, m // shared))

        def layer(p, x):
            parts = (f(p, x).reshape(*x.shape[:2], -1, m // heads) for f in (q, k, v))
            return jax.nn.dot_product_attention(*parts).reshape(*x.shape[:2], m)

        return layer

    def branches(self, n, m):
        if m == 4:
            return self.dense(n, m)
        a, b = self.any(n, 4, 0), self.any(n, m - 4, 0)
        return lambda p, x: jnp.concatenate([a(p, x), b(p, x)], -1)

    def residual(self, n, m):
        first, inner = self.dense(n, m), self.any(m, m, 0)

        def layer(p, x):
            h = first(p, x)
            return h + inner(p, h)

        return layer

    def loop(self, n, m):
        first, step = self.dense(n, m), self.any(m, m, 0)

        def layer(p, x):
            return lax.scan(lambda h, _: (h + step(p, h) / 2, None), first(p, x), length=2)[0]

        return layer

    def nested(self, n, m):
        a, b = self.any(n, m, 0), self.dense(n, m)
        branch = lambda p, x: lax.cond(x[0, 0, 0] > 0, a, b, p, x)  # noqa: E731
        return self.pick([jax.jit(a), jax.checkpoint(a), branch])

    def weightless(self, n):
        def shuffle(x):
            return x.reshape(*x.shape[:2], 2, -1).swapaxes(2, 3).reshape(x.shape)

        def group_norm(x):
            return jax.nn.standardize(x.reshape(*x.shape[:2], -1, 4), (1, 3), epsilon=0.1).reshape(
                x.shape
            )

        ramp = np.linspace(0.5, 1.5, n, dtype=np.float32)
        return self.pick(
            [
                *[lambda x: x] * 6,
                shuffle,
                group_norm,
                lambda x: jax.nn.standardize(x, epsilon=0.1),
                lambda x: jax.nn.softmax(x) * n,
                lambda x: jnp.cumsum(x, -1) / 2,
                lambda x: jnp.cumsum(x, 1) / 2,
                lambda x: jnp.roll(x, 1, -1),
                lambda x: x[:, ::-1] * ramp,
                lambda x: x + jnp.arange(n) / n,
                lambda x: x * jax.nn.sigmoid(x.mean(1, keepdims=True)),
                lambda x: jnp.pad(x[..., 1:-1], ((0, 0), (0, 0), (1, 1))),
                lambda x: jnp.tile(x[..., : n // 2], 2) + x,
                lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
                lambda x: jnp.tanh(x.reshape(-1, n)).reshape(x.shape),
                lambda x: jnp.fft.rfft(jnp.tile(x, 2)).real[..., :n] / n,
            ]
        )

    def any(self, n, m, depth):
        kinds = [self.dense, self.conv, self.gated, self.attention]
        kinds += [self.branches, self.residual, self.loop, self.nested] if depth else []
        layer, after = self.pick(kinds)(n, m), self.weightless(m)
        return lambda p, x: after(layer(p, x))


def random_network(seed):
    """Returns `fn, params, x`."""
    builder = Builder(seed)
    widths = [builder.pick([8, 12, 16]) for _ in range(3)]
    layers = [builder.dense(4, widths[0])]
    layers += [builder.any(n, m, 1) for n, m in itertools.pairwise(widths)]
    layers.append(builder.dense(widths[-1], 8))
    head = builder.new("kernel", 3 * 8, 2)

    def fn(params, x):
        for layer in layers:
            x = layer(params, x)
        return x.reshape(x.shape[0], -1) @ head(params)

    return fn, builder.params, builder.rng.normal(size=(2, 3, 4)).astype(np.float32)


def random_masks(params, seed):
    """Whole slices and single entries pruned at random, whether they belong together or not."""
    rng = np.random.default_rng(seed)
    masks = {}
    for layer, leaves in params.items():
        for name, leaf in leaves.items():
            mask = rng.random(leaf.shape) > rng.choice([0, 0.2, 0.6])
            for axis, length in enumerate(leaf.shape):
                pruned = rng.random(length) < rng.choice([0, 0.2, 0.5])
                np.moveaxis(mask, axis, 0)[pruned] = False
            masks[f"{layer}/{name}"] = mask
    return masks
