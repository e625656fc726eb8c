"""Training in sparse form, where the params hold only their kept values."""

from jaxsparse.training.sparse_form import serialization  # noqa: F401  # It registers the weights.
