"""Everything that depends on how a version of JAX spells its jaxprs (0.10 and 0.12)."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

# `closed_call` and `call` are 0.10's names for what 0.12 calls `eval_jaxpr`.
PLAIN_CALLS = frozenset({"jit", "remat2", "closed_call", "call", "eval_jaxpr"})
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})

# JAX lists these among an equation's effects, but nothing outside the program can see them.
_BOOKKEEPING = frozenset({"NamedAxisEffect", "InternalMutableArrayEffect", "ReadEffect"})


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants' values. Open and closed jaxprs are one class from 0.12."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def inner_jaxprs(eqn: core.JaxprEqn) -> list[Any]:
    """The jaxprs that an equation holds; for `while`, the condition and then the body."""
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    found: list[Any] = []
    for param in eqn.params.values():
        first = param[0] if type(param) is tuple and param else param
        if isinstance(first, (core.Jaxpr, core.ClosedJaxpr)):
            found += [param] if first is param else param
    return found


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are carried, and how many are sliced."""
    if "num_consts" in eqn.params:  # 0.10
        carried = eqn.params["num_carry"]
        return carried, len(eqn.invars) - eqn.params["num_consts"] - carried
    _, carry, xs = eqn.params["ft_in"].unpack()
    return len(carry), len(xs)


def stacked(aval: Any, length: int) -> Any:
    """The type of `length` values of this type, as a scan stacks them."""
    return core.unmapped_aval(length, 0, aval)


def has_effects(eqn: core.JaxprEqn) -> bool:
    """Whether the equation does something besides computing: printing, a callback, a write."""
    return any(type(effect).__name__ not in _BOOKKEEPING for effect in eqn.effects)


def is_ref(aval: Any) -> bool:
    """Whether this is the type of a mutable array."""
    return isinstance(aval, jax.ref.AbstractRef)


def replaying(eqn: core.JaxprEqn) -> Any:
    """A context in which new operations carry the equation's name scope and source line."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def bind(eqn: core.JaxprEqn, values: Sequence[Any], changes: Mapping[str, Any]) -> list[Any]:
    """Applies the equation's primitive to new operands, with some of its parameters changed."""
    primitive = eqn.primitive
    params = primitive.get_bind_params({**eqn.params, **changes})
    with replaying(eqn), eqn.ctx.manager:
        result = primitive.bind(*values, **params)
    return list(result) if primitive.multiple_results else [result]


def source_line(eqn: core.JaxprEqn) -> str:
    """The user's line that made the equation, as `file.py:12:4 (function)`."""
    return source_info_util.summarize(eqn.source_info)


def trim(eqn: core.JaxprEqn, used: Sequence[bool]) -> core.JaxprEqn:
    """The equation without the inner work, operands and results that `used` does not need."""
    operands = list(dict.fromkeys(v for v in eqn.invars if isinstance(v, core.Var)))
    results = list(itertools.compress(eqn.outvars, used))
    debug_info = inner_jaxprs(eqn)[0].debug_info.with_unknown_names()
    alone = core.Jaxpr([], operands, results, [eqn], eqn.effects, debug_info)
    trimmed, _ = partial_eval.dce_jaxpr(alone, [True] * len(results))
    return trimmed.eqns[0] if trimmed.eqns else eqn


def scope_names(eqn: core.JaxprEqn) -> list[str]:
    """The very strings that the `jax.named_scope`s round the equation were given."""
    return [scope.name for scope in eqn.source_info.name_stack.stack]
