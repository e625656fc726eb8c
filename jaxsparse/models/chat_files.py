"""Files whose records may be conversations, which are read through the model's chat template."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.models.chat_template import ChatTemplate, read_template
from jaxsparse.models.text import Record, TextFile
from jaxsparse.storage.errors import FileFormatError

_FORM = 'Give a list such as [{"role": "user", "content": "Hello"}].'


@dataclasses.dataclass(frozen=True)
class ChatFile(TextFile):
    """A file in which a record may have `messages` in the place of `text`.

    Attributes:
        model_folder: Where the chat template is. It is read only if some record needs it.
    """

    model_folder: Path = dataclasses.field(kw_only=True)

    def _text_and_separator(self, record: Record) -> tuple[str, str]:
        if self._is_chat(record):
            return self._chat(record), ""  # A conversation marks its own end.
        return super()._text_and_separator(record)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        template = read_template(self.model_folder)
        if template is None:
            raise FileFormatError(
                self.path,
                f"it holds messages, but the model in {self.model_folder} has no chat template to "
                "turn them into text. Use its instruction-tuned version, put a chat_template.jinja "
                "in its folder, or give records with a `text`.",
            )
        return template

    def _is_chat(self, record: Record) -> bool:
        if self.column is not None:
            return isinstance(record.get(self.column), list)
        return record.key("messages") is not None and record.get("text") is None

    def _chat(self, record: Record) -> str:
        template = self._template
        given = record.get(self.column or "messages")
        try:
            if not isinstance(given, list) or not given:
                raise InputError(f"the messages are {_shown(given)}. {_FORM}")
            messages = [_message(each) for each in given]
            return template.render(messages, tools=record.get("tools"))
        except InputError as error:
            raise FileFormatError(self.path, f"in line {record.line}, {error}") from None


def _message(given: Any) -> dict[str, Any]:
    """A message whose content is one string. A template might print any other as Python does."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"the message {_shown(given)} has no role. {_FORM}")
    content = given.get("content")
    if content is None and given.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"a message's content is {_shown(content)}, not text. {_FORM}")
    return given | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]
