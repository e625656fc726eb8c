"""The README and the docs: their examples run, and their links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

import jaxsparse as js

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RECIPES = ROOT / "docs" / "recipes.md"
THIRD_PARTY = re.compile(r"^(import|from) (keras|qwix|transformers)\b", re.MULTILINE)


def run_examples(page, start=0, end=None):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    with js.registry_scope():
        for block in BLOCK.finditer(text[:end], start):
            padding = "\n" * text.count("\n", 0, block.start(1))  # For true line numbers.
            exec(compile(padding + block[1], page, "exec"), namespace)
    assert namespace["js"] is js


def recipes():
    elsewhere = pytest.mark.skipif(
        not os.environ.get("JAXSPARSE_THIRD_PARTY"), reason="`nox -s recipes` runs it"
    )
    for section in re.finditer(r"^## (.*)\n((?!## ).*\n)*", RECIPES.read_text("utf-8"), re.M):
        marks = [elsewhere] if THIRD_PARTY.search(section[0]) else []
        yield pytest.param(*section.span(), id=section[1], marks=marks)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != RECIPES and BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize(("start", "end"), list(recipes()))
def test_each_recipe_runs_alone(start, end, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(RECIPES, start, end)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]
