"""The note that a pruned model's card starts with."""

import re

NAME = "readme.md"

# The Hub reads the YAML between two such lines only if nothing comes before them.
_FRONT_MATTER = re.compile(rb"\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(\r?\n|\Z)", re.DOTALL)


def with_note(card: bytes, how: str) -> bytes:
    """A model card that first says how the model was pruned, right after its front matter."""
    card = card.removeprefix(b"\xef\xbb\xbf")  # A byte order mark would hide the front matter.
    newline = b"\r\n" if b"\r\n" in card else b"\n"
    note = (
        f"> **This model was pruned** with jaxsparse. {how} The text and the results on this page "
        "describe the model before that."
    )
    header = b""
    body = card
    front_matter = _FRONT_MATTER.match(card)
    if front_matter:
        header = front_matter[0].rstrip() + 2 * newline
        body = card[front_matter.end() :]
    return header + note.encode() + 2 * newline + body.lstrip(b"\r\n")
