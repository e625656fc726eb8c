"""Reading the layout of each weight from the program that uses it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.layout import Layout
from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.core.selectors import exact, match
from jaxsparse.ir.trace import trace
from jaxsparse.ir.uses import ParameterUses, Stop, Usage, Use
from jaxsparse.masks.conventions import Role
from jaxsparse.masks.registry import Registry, registry_or_default

_is_state = match(["batch_stats", "cache", "intermediates"])


_UNUSED = "the traced function uses it in no product or convolution"


class _Finding(NamedTuple):
    role: Role
    layout: Layout | None = None
    doubt: str | None = None


def trace_registry(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    registry: Registry | None = None,
    strict: bool = False,
) -> Registry:
    """A registry with the true layout of each weight, read from the jaxpr of `fn(params, *args)`.

    Each parameter is followed to the matrix products and convolutions that use it. Whatever its
    name, it is a weight if it is the matrix of one, and an embedding if rows are looked up in it.
    A weight whose uses disagree, or that cannot be followed, is marked as in doubt: a pattern
    that needs its axes raises an error with its path and the cause.

    >>> params = {"mix": jnp.ones((3, 4, 2))}
    >>> mix = lambda params, x: jnp.einsum("oil,lbi->lbo", params["mix"], x)
    >>> registry = js.trace_registry(mix, params, jnp.ones((2, 5, 4)))
    >>> registry.describe("mix", params["mix"]).layout
    Layout(inputs=1, outputs=0, stack=2)

    Args:
        fn: The model, as any function that JAX can trace. It is not run.
        params: Its parameters. These and `args` may be `jax.ShapeDtypeStruct`s.
        *args: Its other arguments.
        registry: What to build on; by default, the default registry. Its functions, exclusions
            and explicit layouts are kept.
        strict: Whether to raise at once, listing every leaf in doubt that may be a weight.

    Raises:
        ValueError: With `strict`, if the layout of a weight is not settled.

    Warns:
        PruningWarning: The zeros of a weight would not reach its product: it is standardised, say.
    """
    uses = ParameterUses(trace(fn, params, *args))
    result = read_layouts(uses, params, registry)
    if strict:
        _refuse_doubts(result, params)
    _warn_of_filled_zeros(uses, result, params)
    return result


def read_layouts(
    uses: ParameterUses, params: Any, registry: Registry | None = None, *, doubt_unused: bool = True
) -> Registry:
    """`trace_registry` for a traced program. Unused weights may keep their names' layouts."""
    named = {path: info.role for path, info in Registry().describe_tree(params).items()}
    companions = _companions(uses.usages, named)
    findings = {
        path: _judge(usage, named[path], uses.params[path].shape)
        for path, usage in uses.usages.items()
        if path not in companions
    }
    if not doubt_unused:
        findings = {path: each for path, each in findings.items() if each.doubt != _UNUSED}
    # Later entries win, so the user's come after what the program says.
    return Registry(_extend(Registry(), findings).entries + registry_or_default(registry).entries)


def _warn_of_filled_zeros(uses: ParameterUses, registry: Registry, params: Any) -> None:
    every = (use for usage in uses.usages.values() for use in usage.uses if use.meets_data)
    filled = {use.path: step for use in every if (step := uses.filling_step(use))}
    infos = registry.describe_tree(params) if filled else {}
    places = [
        f"{path}: the {step.op.place}"
        for path, step in filled.items()
        if infos[path].role == "weight" and not infos[path].excluded
    ]
    if places:
        warnings.warn(
            "fn turns the zeros of these weights into other numbers before it multiplies by them, "
            "so pruning them makes no product sparse. Store the weights as the product gets them, "
            f"or pass a registry= that excludes them.{listing(places)}",
            PruningWarning,
            stacklevel=3,
        )


def _extend(registry: Registry, findings: Mapping[str, _Finding]) -> Registry:
    """Adds one entry for each distinct finding, so that look-ups stay quick in deep models."""
    groups: dict[_Finding, list[str]] = {}
    for path, finding in findings.items():
        groups.setdefault(finding, []).append(path)
    for (role, layout, doubt), paths in groups.items():
        registry = registry.add(exact(paths), layout, role=role, doubt=doubt)
    return registry


def _refuse_doubts(registry: Registry, params: Any) -> None:
    doubts = [
        f"\n  {printable(path)}: {info.doubt}"
        for path, info in registry.describe_tree(params).items()
        if info.doubt and info.role in ("weight", "unknown") and not info.excluded
    ]
    if doubts:
        raise ValueError(
            f"The program does not settle the layout of these weights:{''.join(doubts)}\n"
            "Pass a registry= that gives their layouts with `add`, or that excludes them."
        )


def _companions(usages: Mapping[str, Usage], named: Mapping[str, Role]) -> set[str]:
    """Leaves that reach a product but are no weights: state, and a weight's masks and scales."""
    weights = {
        (use.op, use.operand)
        for path, usage in usages.items()
        for use in usage.uses
        if named[path] == "weight"
    }

    def accompanies(use: Use) -> bool:
        combined = any(s.kind == "elementwise" and len(s.operands) > 1 for s in use.lineage.steps())
        return combined and (named[use.path] == "other" or (use.op, use.operand) in weights)

    return {
        path
        for path, usage in usages.items()
        if named[path] in ("other", "unknown")
        and (_is_state(path, None) or (usage.uses and all(map(accompanies, usage.uses))))
    }


def _judge(usage: Usage, named: Role, shape: Sequence[int]) -> _Finding:
    """What a parameter is, given all that happens to it and the role that its name suggests."""
    stops = {stop.kind: stop for stop in reversed(usage.stops)}
    is_table = named == "embedding" or "lookup" in stops
    # Products among parameters alone, as in spectral norm or a regulariser, make no layer.
    uses = [u for u in usage.uses if u.meets_data] or [u for u in usage.uses if not u.meets_weight]
    if uses:
        role: Role = "embedding" if is_table else "weight"
        doubt = _lost(stops["lost"]) if "lost" in stops else _disagreement(uses, shape)
        return _Finding(role, doubt=doubt) if doubt else _Finding(role, _layout(uses[0]))
    if "lookup" in stops and named != "other":
        return _Finding("embedding")
    if named == "other":
        return _Finding("other")
    if usage.uses:
        # Naming the line and not the other parameter lets all layers share one registry entry.
        source = usage.uses[0].op.source
        return _Finding(named, doubt=f"it is multiplied only by another parameter, at {source}")
    if unfollowed := stops.get("lost") or stops.get("changed"):
        return _Finding(named, doubt=_lost(unfollowed))
    if "offset" in stops:
        return _Finding("other" if named == "weight" else named)
    return _Finding(named, doubt=_UNUSED)


def _lost(stop: Stop) -> str:
    return f"it cannot be followed through the {stop.op.name} at {stop.op.source}"


def _disagreement(uses: Sequence[Use], shape: Sequence[int]) -> str | None:
    def essence(use: Use) -> list[set[int]]:
        return [{axis for axis in group if shape[axis] > 1} for group in use.axes or ()]

    first = uses[0]
    for use in uses:
        if use.axes is None:
            return f"a reshape gives one of its axes two roles in the product at {use.op.source}"
        if essence(use) != essence(first):
            return (
                f"its uses disagree: {_layout(first)} at {first.op.source}, "
                f"but {_layout(use)} at {use.op.source}"
            )
    return None


def _layout(use: Use) -> Layout:
    assert use.axes is not None
    stack, _, inputs, outputs = (group[0] if len(group) == 1 else group for group in use.axes)
    return Layout(inputs, outputs, stack)
