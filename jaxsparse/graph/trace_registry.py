"""Reading the layout of each weight from the program that uses it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.layout import Layout
from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.core.selectors import exact, match
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.lineage import Stop
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.model import analyse
from jaxsparse.ir.uses import ParameterUses, Usage
from jaxsparse.masks.conventions import Role
from jaxsparse.masks.registry import Registry, registry_or_default

_is_state = match(["batch_stats", "cache", "intermediates"])

_UNUSED = "the traced function uses it in no matmul or convolution"


class _Finding(NamedTuple):
    """What a parameter is, or why that is in doubt."""

    role: Role
    layout: Layout | None = None
    doubt: str | None = None
    is_unused: bool = False


def trace_registry(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    registry: Registry | None = None,
    strict: bool = False,
) -> Registry:
    """A registry with the true layout of each weight, read from the jaxpr of `fn(params, *args)`.

    Each parameter is followed to the matmuls and convolutions that use it. Whatever its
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
        PruningWarning: The zeros of a weight would not reach its matmul: it is standardised, say.
    """
    uses = analyse(fn, params, *args).uses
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
    findings = {}
    for path, usage in uses.usages.items():
        if path in companions:
            continue
        finding = _judge(usage, named[path], uses.params[path].shape)
        if doubt_unused or not finding.is_unused:
            findings[path] = finding
    # Later entries win, so the user's come after what the program says.
    return Registry(_extend(Registry(), findings).entries + registry_or_default(registry).entries)


def _warn_of_filled_zeros(uses: ParameterUses, registry: Registry, params: Any) -> None:
    filled = {}
    for layer in uses.layers:
        step = uses.filling_step(layer) if layer.has_activation_operand else None
        if step is not None:
            filled[layer.path] = step
    infos = registry.describe_tree(params) if filled else {}
    places = []
    for path, info in infos.items():
        if path in filled and info.role == "weight" and not info.excluded:
            places.append(f"{path}: the {filled[path].op.place}")
    if places:
        warnings.warn(
            "fn turns the zeros of these weights into other numbers before it multiplies by them, "
            "so pruning them makes no matmul sparse. Store the weights as the matmul gets them, "
            f"or pass a registry= that excludes them.{listing(places)}",
            PruningWarning,
            stacklevel=3,
        )


def _extend(registry: Registry, findings: Mapping[str, _Finding]) -> Registry:
    """Adds one entry for each distinct finding, so that look-ups stay quick in deep models."""
    groups: dict[_Finding, list[str]] = {}
    for path, finding in findings.items():
        groups.setdefault(finding, []).append(path)
    for finding, paths in groups.items():
        registry = registry.add(
            exact(paths), finding.layout, role=finding.role, doubt=finding.doubt
        )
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
    """Leaves that reach a matmul but are no weights: state, and a weight's masks and scales."""
    weight_operands: set[tuple[Step, int]] = set()
    for path, usage in usages.items():
        if named[path] == "weight":
            weight_operands.update((layer.step, layer.operand) for layer in usage.uses)

    def accompanies(layer: LinearLayer) -> bool:
        steps = layer.lineage.steps()
        if not any(step.kind == "elementwise" and len(step.operands) > 1 for step in steps):
            return False
        return named[layer.path] == "other" or (layer.step, layer.operand) in weight_operands

    companions = set()
    for path, usage in usages.items():
        if named[path] not in ("other", "unknown"):
            continue
        if _is_state(path, None) or (usage.uses and all(map(accompanies, usage.uses))):
            companions.add(path)
    return companions


def _judge(usage: Usage, named: Role, shape: Sequence[int]) -> _Finding:
    """What a parameter is, given all that happens to it and the role that its name suggests."""
    stops = {stop.kind: stop for stop in reversed(usage.stops)}
    is_table = named == "embedding" or "lookup" in stops
    # Matmuls among parameters alone, as in spectral norm or a regulariser, make no layer.
    layers = [layer for layer in usage.uses if layer.has_activation_operand]
    if not layers:
        layers = [layer for layer in usage.uses if not layer.has_weight_operand]
    if layers:
        role: Role = "embedding" if is_table else "weight"
        doubt = _lost(stops["lost"]) if "lost" in stops else _disagreement(layers, shape)
        return _Finding(role, doubt=doubt) if doubt else _Finding(role, _layout(layers[0]))
    if "lookup" in stops and named != "other":
        return _Finding("embedding")
    if named == "other":
        return _Finding("other")
    if usage.uses:
        # Naming the line and not the other parameter lets all layers share one registry entry.
        source = usage.uses[0].op.source
        return _Finding(named, doubt=f"it is multiplied only by another parameter, at {source}")
    unfollowed = stops.get("lost") or stops.get("changed")
    if unfollowed is not None:
        return _Finding(named, doubt=_lost(unfollowed))
    if "offset" in stops:
        return _Finding("other" if named == "weight" else named)
    return _Finding(named, doubt=_UNUSED, is_unused=True)


def _lost(stop: Stop) -> str:
    return f"it cannot be followed through the {stop.op.name} at {stop.op.source}"


def _disagreement(layers: Sequence[LinearLayer], shape: Sequence[int]) -> str | None:
    """Why the layers of one weight do not settle its layout, if they do not."""
    long_axes = {axis for axis, size in enumerate(shape) if size > 1}

    def roles(layer: LinearLayer) -> list[set[int]]:
        return [long_axes.intersection(axes) for axes in layer.axes or ()]

    first = layers[0]
    for layer in layers:
        if layer.axes is None:
            return f"a reshape gives one of its axes two roles in the matmul at {layer.op.source}"
        if roles(layer) != roles(first):
            return (
                f"its uses disagree: {_layout(first)} at {first.op.source}, "
                f"but {_layout(layer)} at {layer.op.source}"
            )
    return None


def _layout(layer: LinearLayer) -> Layout:
    def plain(axes: tuple[int, ...]) -> int | tuple[int, ...]:
        return axes[0] if len(axes) == 1 else axes

    assert layer.axes is not None
    return Layout(plain(layer.axes.inputs), plain(layer.axes.outputs), plain(layer.axes.stack))
