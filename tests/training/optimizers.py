"""Every optimizer alias of optax, and much of `optax.contrib`."""

import inspect
import warnings

import optax
from optax import contrib

from tests.training.helper import loss

RATE = 0.02
EPS = 1e-3  # The usual ones are zero in float16, which optax refuses.


def build(factory, **options):
    accepted = inspect.signature(factory).parameters
    usual = {"learning_rate": RATE, "max_learning_rate": RATE, "eps": EPS, "key": 0}
    if "eps_root" in accepted and accepted["eps_root"].default:
        usual["eps_root"] = EPS
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return factory(**{name: usual[name] for name in usual.keys() & accepted} | options)


ALIASES = {
    name: factory
    for name, factory in inspect.getmembers(optax, inspect.isfunction)
    if inspect.unwrap(factory).__module__ == optax.sgd.__module__
}
CONTRIB = (
    *("acprop", "ademamix", "adopt", "cocob", "dadapt_adamw", "dog", "madgrad", "momo"),
    *("momo_adam", "muon", "prodigy", "schedule_free_adamw", "simplified_ademamix", "sophia"),
)
OPTIMIZERS = {
    **{name: build(factory) for name, factory in ALIASES.items()},
    **{name: build(getattr(contrib, name)) for name in CONTRIB},
    "lbfgs": build(optax.lbfgs, memory_size=2, linesearch=None),
    "factored_adafactor": build(optax.adafactor, min_dim_size_to_factor=2, momentum=0.9),
    "clipped_nadamw": optax.chain(
        optax.clip_by_global_norm(1.0), build(optax.adamw, nesterov=True)
    ),
    "flattened_nadam": optax.flatten(build(optax.adam, nesterov=True)),
    "mechanize": contrib.mechanize(optax.sgd(RATE)),
    "sam": contrib.sam(optax.sgd(RATE), optax.chain(contrib.normalize(), optax.sgd(RATE))),
}


def extra_arguments(name, params):
    """What the optimizer of this name asks for beside gradients."""
    if name in ("polyak_sgd", "momo", "momo_adam"):
        return {"value": loss(params)}
    return {"obj_fn": loss} if name == "sophia" else {}
