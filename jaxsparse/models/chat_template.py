"""A model's chat template, which turns a list of messages into the text that it was tuned on."""

import datetime
import json
from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.models.extra import require
from jaxsparse.models.text import read_text
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.huggingface import read_json_if_present

_TODAY = datetime.datetime(2025, 1, 1)
"""Some templates state the date. A fixed one gives the same tokens on every day."""


class ChatTemplate:
    """A Jinja template. It comes with a download, so it runs in Jinja's sandbox.

    Attributes:
        path: The file that it is from.
    """

    def __init__(self, path: Path, source: str, special_tokens: dict[str, str]) -> None:
        self.path = path
        self._special_tokens = special_tokens
        environment = _environment()
        try:
            self._template = environment.from_string(source)
        except Exception as error:
            raise FileFormatError(path, f"its chat template is not valid ({error})") from None

    def render(self, messages: list[Any], *, tools: Any = None, prompt: bool = False) -> str:
        """The text of a conversation. With `prompt`, it ends with the assistant's header."""
        try:
            return self._template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=prompt,
                **self._special_tokens,
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, so it may raise anything.
            raise InputError(f"the chat template in {self.path} fails ({error})") from None


def read_template(folder: Path) -> ChatTemplate | None:
    """The template of `chat_template.jinja`, or else that of `tokenizer_config.json`."""
    config_file = folder / "tokenizer_config.json"
    config = read_json_if_present(config_file)
    path = folder / "chat_template.jinja"
    source: Any
    if path.exists():
        source = read_text(path)
    else:
        path = config_file
        source = config.get("chat_template")
    if not source:
        return None
    if isinstance(source, list):
        source = _default_template(source)
    if not isinstance(source, str):
        raise FileFormatError(path, "its chat_template is neither text nor a list with a default")
    special_tokens = _special_tokens(read_json_if_present(folder / "special_tokens_map.json"))
    return ChatTemplate(path, source, special_tokens | _special_tokens(config))


def _default_template(named: list[Any]) -> Any:
    for each in named:
        if isinstance(each, dict) and each.get("name") == "default":
            return each.get("template")
    return None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and the like."""
    tokens = {}
    for name, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _environment() -> Any:
    """The settings and the helpers that templates for `transformers` count on."""
    sandbox = require("jinja2.sandbox", "A chat template")
    extensions = require("jinja2.ext", "A chat template")

    class GenerationTag(extensions.Extension):  # type: ignore[name-defined]
        """`{% generation %}` marks the assistant's text for training, and changes nothing."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[extensions.loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = _TODAY.strftime
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> None:
    raise ValueError(message)
