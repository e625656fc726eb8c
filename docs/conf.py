"""Sphinx settings for the manual."""

import re
from typing import Any

import jaxsparse

project = "jaxsparse"
release = jaxsparse.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "literal"
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_use_ivar = True


def _escape(found: re.Match[str]) -> str:
    code, suffix = found.groups()
    return r"\|" if code is None else code + (rf"\ {suffix}" if suffix else "")


def _as_restructured_text(*event: Any) -> None:
    """Docstrings are written to be read as they are, with |x| for a magnitude and `Name`s."""
    lines, in_example = event[-1], False
    for index, line in enumerate(lines):
        in_example = bool(line.strip()) and (in_example or line.lstrip().startswith(">>>"))
        if not in_example:
            lines[index] = re.sub(r"(`[^`]+`)(\w*)|\|", _escape, line)


def setup(app: Any) -> None:
    """Sphinx's entry point."""
    app.connect("autodoc-process-docstring", _as_restructured_text, priority=100)
