import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.ir.mixed_precision import round_products
from jaxsparse.ir.trace import trace


def test_a_transposed_weight_gets_the_gradient_of_the_rounded_operands():
    rng = np.random.default_rng(0)
    w, x, g = (rng.standard_normal(s, np.float32) for s in [(64, 64), (4, 32, 64), (4, 32, 64)])
    program = trace(lambda p, x: jnp.sum(x @ p["w"].T * g), {"w": w}, x).program
    rounded = round_products(program, jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda w, x: rounded.run(w, x)[0]))(w, x)
    g, x = (array.astype(jnp.bfloat16).astype(np.float32) for array in (g, x))
    np.testing.assert_allclose(gradient, np.einsum("bto,bti->oi", g, x), atol=1e-4)
