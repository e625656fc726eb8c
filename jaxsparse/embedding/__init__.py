"""Row-sparse, masked Adagrad for embedding tables too large to pass over at each step."""

from jaxsparse.embedding.gradients import value_and_grad
from jaxsparse.embedding.optimizer import adagrad, partition
from jaxsparse.embedding.rows import RowGrad, lookup
from jaxsparse.embedding.state import AdagradState, effective_learning_rate
from jaxsparse.embedding.updates import RowUpdate, apply_updates

__all__ = [
    "AdagradState",
    "RowGrad",
    "RowUpdate",
    "adagrad",
    "apply_updates",
    "effective_learning_rate",
    "lookup",
    "partition",
    "value_and_grad",
]
