"""The README and the docs: their examples run, and their links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

import jaxsparse as js
from tests.models.helpers import copy_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RECIPES, TUTORIAL = ROOT / "docs" / "recipes.md", ROOT / "docs" / "tutorial.md"
THIRD_PARTY = re.compile(r"^(import|from) (jax2onnx|keras|qwix|transformers)\b", re.MULTILINE)


def run_examples(page, start=0, end=None, edit=str):
    text, namespace = edit(page.read_text("utf-8")), {"__name__": "__main__"}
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in (RECIPES, TUTORIAL) and BLOCK.search(p.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.slow
def test_the_tutorial_runs_on_a_tiny_model(tmp_path, monkeypatch):
    def on_a_tiny_model(text):
        text = text.replace('"distilbert/distilgpt2", 64, 128', '"model", 8, 16')
        return text.replace('unpruned="wte"', 'unpruned="wte", only_if_faster=False')

    copy_model("gpt2", tmp_path)
    monkeypatch.chdir(tmp_path)
    run_examples(TUTORIAL, edit=on_a_tiny_model)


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
