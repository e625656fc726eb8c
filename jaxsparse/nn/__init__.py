"""Batch norm fused with a residual sum and an activation, as a function and as Flax layers."""

from jaxsparse.nn import linen, nnx
from jaxsparse.nn.batch_norm import bn_add_act, bn_add_act_inference

__all__ = ["bn_add_act", "bn_add_act_inference", "linen", "nnx"]
