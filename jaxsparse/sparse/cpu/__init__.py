"""The CPU kernels: their C++ source, how it is built, and how JAX calls it."""
