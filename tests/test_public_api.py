"""Pins the public names and signatures, since other programs are written against them.

After adding to the API, run `python -m tests.test_public_api` and review the difference.
"""

import inspect
import re
from pathlib import Path

import jaxsparse as js

PINNED = Path(__file__).parent / "data" / "public_api.txt"
INTERNAL = {
    "alternatives",
    "spelling",
    "units",
    "ranking",
    "expand",
    "live_units",
    "pruned_count",
    "any_in_unit",
}


def signature(function):
    """Without annotations, whose text depends on the versions of Python and JAX."""
    found = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if each.name != "self"
    ]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<(function|class|flax)[^>]*>", "…", text)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("jaxsparse")


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and is_ours(value):
        is_interface = getattr(value, "_is_protocol", False) or issubclass(value, Warning)
        # NNX's metaclass hides the constructor's signature.
        constructor = value.__init__ if inspect.isfunction(value.__init__) else value
        yield name if is_interface else name + signature(constructor)
        for member, method in inspect.getmembers(value, inspect.isfunction):
            inherited = value is not js.Method and issubclass(value, js.Method)
            if is_ours(method) and not (inherited or member[0] == "_" or member in INTERNAL):
                yield f"{name}.{member}{signature(method)}"
    else:
        yield name + (signature(value) if inspect.isroutine(value) else "")


def listing():
    return "".join(f"{line}\n" for line in describe("js", js))


def test_names_and_signatures_are_as_pinned():
    assert listing().splitlines() == PINNED.read_text("utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text(listing(), "utf-8")
