"""Cutting a program at its tags: fed values become inputs, and fetched values the outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from jaxsparse.graph.tags import Site, Tag, find_tags, spoken
from jaxsparse.ir import compat
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.program import Call, FlatFunction, Op, Program, Scan, Value

_WHY_CLOSED = {
    "cond": "only one branch runs, so the value may not exist",
    "while": "the number of steps is not known, so the values cannot be stacked",
    "shard_map": "each device has a value of its own there",
}


class Cut(NamedTuple):
    """A pruned program. Its inputs are the original ones and then the sites of `fed`."""

    program: Program
    fetched: list[Tag]
    fed: list[Tag]


def cut(program: Program, fetch: Sequence[str], feed: Sequence[str], *, keep_effects: bool) -> Cut:
    """The part of a program that computes the tags in `fetch`, given those in `feed`."""
    by_name: dict[str, list[Tag]] = {}
    for found in find_tags(program):
        by_name.setdefault(found.name, []).append(found)
    fetched = [_choose(by_name, name, "fetch") for name in fetch]
    fed = [_choose(by_name, name, "feed") for name in feed]
    for found in fed:
        if found.name not in fetch and _is_bypassed(program, found):
            raise ValueError(
                f"Cannot feed {found.name!r}: the code after {found.sites[0].op.source} reads the "
                "value from before the tag, so a feed would change nothing. Use what the tag "
                f"returns: value = js.graph.tag(value, {found.name!r})."
            )
    out_sites = [site for found in fetched for site in found.sites]
    in_sites = [site for found in fed for site in found.sites]
    opened = _Opener(out_sites, in_sites).program(program, [*out_sites, *in_sites], 0)
    inputs = program.inputs + tuple(opened.fed[site] for site in in_sites)
    whole = Program(inputs, opened.ops, tuple(opened.fetched[site] for site in out_sites))
    return Cut(drop_dead_code(whole, keep_effects=keep_effects), fetched, fed)


def _choose(by_name: dict[str, list[Tag]], name: str, verb: str) -> Tag:
    """The one tag of this name, if the program can be cut there."""
    problem = f"Cannot {verb} {name!r}:"
    if name not in by_name:
        names = ", ".join(map(repr, by_name))
        known = f"Its tags are {names}." if names else "Name values with js.graph.tag."
        raise ValueError(f"{problem} the function has no such tag. {known}")
    originals = [tag for tag in by_name[name] if not tag.sites[0].is_recomputation]
    found, *others = originals or by_name[name]
    if others:
        places = "; ".join(dict.fromkeys(tag.sites[0].op.source for tag in (found, *others)))
        raise ValueError(
            f"{problem} the name is ambiguous, as it is used {1 + len(others)} times (at {places})."
            " Give each use its own name. To name a whole pytree, use js.graph.tag."
        )
    if verb == "feed" and len(by_name[name]) > 1:
        raise ValueError(
            f"{problem} the function's backward pass computes it again under remat. "
            "Take the subgraph of the forward function, and differentiate that."
        )
    if not found.is_whole:
        raise ValueError(
            f"{problem} JAX removed some arrays of the tagged tree as unused when it transformed "
            "the code round the tag. Tag the arrays that you need one by one."
        )
    for scope in dict.fromkeys(scope for site in found.sites for scope in site.scopes):
        if obstacle := _obstacle(scope, verb):
            raise ValueError(
                f"{problem} it is inside the {spoken(scope)} at {scope.source}, which cannot be "
                f"cut: {obstacle}. Tag what goes into the {spoken(scope)} or what comes out."
            )
    return found


def _is_bypassed(program: Program, found: Tag) -> bool:
    """Whether the program goes on with the untagged value, and never with the tagged one."""

    def readers(site: Site, value: Value) -> int:
        home = site.scopes[-1].bodies[0] if site.scopes else program
        return len(home.consumers.get(value, ())) + (value in home.outputs)

    unread = not any(readers(site, site.op.outputs[0]) for site in found.sites)
    return unread and any(readers(site, site.op.inputs[0]) > 1 for site in found.sites)


def _obstacle(scope: Op, verb: str) -> str | None:
    if not isinstance(scope, Call):
        return _WHY_CLOSED.get(scope.name, "it runs its body in a way of its own")
    if scope.has_custom_derivative and verb == "feed":
        return "its custom derivative would no longer match its values"
    return None


class _Opened(NamedTuple):
    """Operations, with the value that each fed site reads and each fetched site gives."""

    ops: tuple[Op, ...]
    fed: dict[Site, Value]
    fetched: dict[Site, Value]


class _Opener:
    """Leads the values at some sites in and out through the calls and loops round them."""

    def __init__(self, fetched: Sequence[Site], fed: Sequence[Site]) -> None:
        self._fetched, self._fed = set(fetched), set(fed)

    def program(self, program: Program, sites: Sequence[Site], depth: int) -> _Opened:
        below: dict[Op, list[Site]] = {}
        for site in dict.fromkeys(sites):
            below.setdefault((*site.scopes, site.op)[depth], []).append(site)
        ops: list[Op] = []
        fed, fetched = {}, {}
        for op in program.ops:
            if op in below:
                part = self._op(op, below[op], depth)
                ops += part.ops
                fed.update(part.fed)
                fetched.update(part.fetched)
            else:
                ops.append(op)
        return _Opened(tuple(ops), fed, fetched)

    def _op(self, op: Op, sites: list[Site], depth: int) -> _Opened:
        if isinstance(op, Call):
            return _open_call(op, self.program(op.body, sites, depth + 1))
        (site,), (result,) = sites, op.outputs
        fetched = {site: result} if site in self._fetched else {}
        if site not in self._fed:
            return _Opened((op,), {}, fetched)
        source = Value(result.aval)
        return _Opened((dataclasses.replace(op, inputs=(source,)),), {site: source}, fetched)


def _open_call(op: Call, inner: _Opened) -> _Opened:
    def outside(value: Value) -> Value:
        return Value(compat.stacked(value.aval, op.length) if isinstance(op, Scan) else value.aval)

    # A value that the call returns anyway is taken from there, with any custom derivative.
    first = op.num_carry if isinstance(op, Scan) else 0
    returned = dict(zip(op.body.outputs[first:], op.outputs[first:], strict=True))
    extra = {value: outside(value) for value in inner.fetched.values() if value not in returned}
    results = returned | extra
    fetched = {site: results[value] for site, value in inner.fetched.items()}
    fed = {site: outside(value) for site, value in inner.fed.items()}
    if not extra and not fed:
        return _Opened((op,), fed, fetched)
    if op.has_custom_derivative:
        body = drop_dead_code(Program(op.body.inputs, inner.ops, tuple(extra)))
        names = tuple(str(s.op.params["name"]) for s, v in inner.fetched.items() if v in extra)
        copy = _Interior("call", op.inputs, tuple(extra.values()), op.eqn, (body,), op, names)
        return _Opened((op, copy), fed, fetched)
    body = Program((*op.body.inputs, *inner.fed.values()), inner.ops, (*op.body.outputs, *extra))
    edited = op.edit(body, (*op.inputs, *fed.values()), (*op.outputs, *extra.values()))
    return _Opened((edited,), fed, fetched)


@dataclasses.dataclass(eq=False, repr=False)
class _Interior(Call):
    """A copy of the start of a function with a custom derivative, beside the untouched call.

    The rule says nothing of values inside the function, so their derivative is refused.
    """

    tags: tuple[str, ...] = ()

    def around(self, body: FlatFunction) -> FlatFunction:
        def forward(*primals: Any) -> tuple[Any, None]:
            return body(*(primal.value for primal in primals)), None

        def backward(_: None, cotangents: Sequence[Any]) -> tuple[None, ...]:
            if all(isinstance(cotangent, SymbolicZero) for cotangent in cotangents):
                return (None,) * len(self.inputs)
            raise ValueError(
                f"Cannot differentiate {', '.join(map(repr, dict.fromkeys(self.tags)))}: it is "
                f"fetched from inside the function with a custom derivative at {self.source}, "
                "and that rule covers only the function's result. Tag the result instead, or "
                "apply jax.lax.stop_gradient to the fetched value."
            )

        guarded = jax.custom_vjp(lambda *values: body(*values))
        guarded.defvjp(forward, backward, symbolic_zeros=True)
        return guarded
