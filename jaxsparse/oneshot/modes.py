"""Noticing a model that was left in training mode."""

from typing import Any

import jax
from flax import nnx

from jaxsparse.ir.program import Program


def training_signs(program: Program, params: Any) -> list[str]:
    """Why the activations may not be those of inference. An NNX model starts in training mode."""
    signs = []
    if draw := next((op for op in program.walk() if op.name == "random_bits"), None):
        signs.append("it draws random numbers, as dropout does" + _place(draw.source))
    if any(getattr(layer, "use_running_average", None) is False for layer in _layers(params)):
        signs.append("it has a batch norm with use_running_average=False")
    return signs


def _place(source: str) -> str:
    return f", at {source}" if source else ""


def _layers(params: Any) -> list[nnx.Module]:
    roots = jax.tree.leaves(params, lambda node: isinstance(node, nnx.Module))
    modules = [root for root in roots if isinstance(root, nnx.Module)]
    return [layer for module in modules for _, layer in nnx.iter_modules(module)]
