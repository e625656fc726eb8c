"""Pins the public names and signatures, since other programs are written against them.

After adding to the API, run `python -m tests.test_public_api` and review the difference.
"""

import inspect
import re
from pathlib import Path

import jaxsparse as js

PINNED = Path(__file__).parent / "data" / "public_api.txt"
DOCS = Path(__file__).parents[1] / "docs"
INTERNAL = {
    "alternatives",
    "spelling",
    "units",
    "ranking",
    "expand",
    "live_units",
    "pruned_count",
    "any_in_unit",
    "check_header",
    "header_fits",
    "kept_counts",
    "share_digits",
}


def documented(text):
    return re.findall(r"^\.\. (?:auto(?!module)\w+|data):: (\w+)", text, re.MULTILINE)


def pages():
    return [page.read_text("utf-8") for page in (DOCS / "api.rst", *DOCS.glob("api/*.rst"))]


def records():
    """The classes that users only receive. Their constructors are not pinned."""
    names = set()
    for page in pages():
        _, _, section = page.partition("What you receive")
        names.update(f"js.{name}" for name in documented(section))
    return names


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
        yield name if is_interface or name in records() else name + signature(constructor)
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


def test_the_reference_has_each_name_once():
    names = [name for name in js.__all__ if not inspect.ismodule(getattr(js, name))]
    assert sorted(documented("\n".join(pages()))) == sorted(names)


def test_public_functions_have_an_example():
    lacking = []
    for module in (js, js.scores, js.graph, js.embedding, js.nn, js.models):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isroutine(value) and ">>>" not in value.__doc__:
                lacking.append(f"{module.__name__}.{name}")
    assert lacking == []


if __name__ == "__main__":
    PINNED.write_text(listing(), "utf-8")
