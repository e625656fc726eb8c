"""The README and the docs: their examples run, and their links lead somewhere."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import jaxsparse as js
from tests.models.helpers import WORDS, copy_encoder

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SECTION = re.compile(r"^## (.*)\n((?!## ).*\n)*", re.MULTILINE)
RECIPE_PAGES = [ROOT / "docs" / "recipes.md", ROOT / "docs" / "deployment.md"]
TUTORIAL = ROOT / "docs" / "tutorial.md"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
THIRD_PARTY = re.compile(r"^(import|from) (jax2onnx|keras|qwix|transformers)\b", re.MULTILINE)
HAS_THIRD_PARTY = bool(os.environ.get("JAXSPARSE_THIRD_PARTY"))


def run_examples(page, start=0, end=None):
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    with js.registry_scope():
        for block in BLOCK.finditer(text[:end], start):
            padding = "\n" * text.count("\n", 0, block.start(1))  # For true line numbers.
            exec(compile(padding + block[1], page, "exec"), namespace)
    assert namespace["js"] is js


def recipes():
    elsewhere = pytest.mark.skipif(not HAS_THIRD_PARTY, reason="`nox -s recipes` runs it")
    for page in RECIPE_PAGES:
        for section in SECTION.finditer(page.read_text("utf-8")):
            if BLOCK.search(section[0]):
                marks = [elsewhere] if THIRD_PARTY.search(section[0]) else []
                yield pytest.param(page, *section.span(), id=section[1], marks=marks)


def pages_with_examples():
    others = [page for page in PAGES if page not in (*RECIPE_PAGES, TUTORIAL)]
    return [page for page in others if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with_examples(), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.slow
def test_the_tutorial_runs_on_a_tiny_model(tmp_path, monkeypatch):
    copy_encoder("classifier", tmp_path / "distilbert").rename(tmp_path / CLASSIFIER)
    rng = np.random.default_rng(0)
    for name, count in (("train.tsv", 40), ("dev.tsv", 8)):
        lines = [f"{' '.join(rng.choice(WORDS, 6))}\t{index % 2}\n" for index in range(count)]
        (tmp_path / name).write_text("".join(lines))
    monkeypatch.chdir(tmp_path)
    serving = THIRD_PARTY.search(TUTORIAL.read_text("utf-8")).start()
    run_examples(TUTORIAL, end=None if HAS_THIRD_PARTY else serving)
    assert Path("pruned-int8.onnx").stat().st_size < Path("dense-int8.onnx").stat().st_size


@pytest.mark.parametrize(("page", "start", "end"), list(recipes()))
def test_each_recipe_runs_alone(page, start, end, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, start, end)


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
