"""Letting a chat model write both sides of a conversation, within its template.

Given the template up to the user's turn, such a model writes a question (Xu et al., 2024,
"Magpie"). The headers between the turns are put in for it.
"""

import collections
from collections.abc import Collection
from typing import NamedTuple

from jaxsparse.core.errors import InputError
from jaxsparse.models.chat_template import ChatTemplate, read_template
from jaxsparse.models.language_model import LanguageModel

_NO_CHAT = "To have the model write plain text, give --no-chat (in Python, chat=False)."


class Headers(NamedTuple):
    """The ids that a template puts around the messages.

    Attributes:
        opening: Before the first question, with any system prompt that the template adds.
        after_question: From the end of the user's text to the start of the assistant's.
        after_answer: From the end of the assistant's text to the start of the user's.
    """

    opening: tuple[int, ...]
    after_question: tuple[int, ...]
    after_answer: tuple[int, ...]

    def longest_question(self, length: int) -> int:
        """The tokens that a question may take, so that a window has room for its answer."""
        fixed = len(self.opening) + len(self.after_question)
        if length < fixed + 3:
            raise InputError(
                f"The chat template takes {fixed} tokens, which leaves a window of {length} no "
                f"room for a question and its answer. Give a longer --length. {_NO_CHAT}"
            )
        return (length - fixed) // 3


def chat_headers(model: LanguageModel, chat: bool | None) -> Headers | None:
    """The headers to write text within, or None for plain text.

    Some base models ship a template too. So unless `chat` says which it is, a model counts as a
    chat model only if its template ends an answer with a token at which its config stops.
    """
    if chat is False:
        return None
    has_tokenizer = (model.folder / "tokenizer.json").exists()
    try:
        template = read_template(model.folder) if has_tokenizer else None
        headers = None if template is None else _find_headers(model, template)
    except InputError as error:
        raise InputError(f"The model cannot write chats, as {error}. {_NO_CHAT}") from None
    if headers is None:
        if chat:
            raise InputError(
                f"{model.folder} has no tokenizer.json with a chat template, so the model cannot "
                "write chats. Leave out --chat (in Python, chat=)."
            )
        return None
    stops_after_answer = not set(model.stop_tokens).isdisjoint(headers.after_answer)
    return headers if chat or stops_after_answer else None


def _find_headers(model: LanguageModel, template: ChatTemplate) -> Headers:
    """Tokenizes whole conversations, since a header's last token depends on what follows it."""

    def encode(contents: list[str]) -> list[int]:
        messages = []
        for role, content in zip(("user", "assistant", "user"), contents, strict=False):
            messages.append({"role": role, "content": content})
        return model.tokenizer.encode(template.render(messages, prompt=True))

    def span(ids: list[int], contents: list[str]) -> tuple[int, int]:
        """Where the ids change with other contents."""
        other = encode(contents)
        if other == ids:
            raise InputError(f"the chat template in {template.path} leaves out a message's content")
        return _common_start(ids, other), len(ids) - _common_start(ids[::-1], other[::-1])

    one = encode(["yes"])
    question_start, question_end = span(one, ["no"])
    three = encode(["yes", "yes", "yes"])
    _, answer_end = span(three, ["yes", "no", "yes"])
    next_start, _ = span(three, ["yes", "yes", "no"])
    headers = Headers(
        tuple(one[:question_start]), tuple(one[question_end:]), tuple(three[answer_end:next_start])
    )
    if not all(headers):
        raise InputError(f"the chat template in {template.path} does not mark every turn")
    return headers


def _common_start(first: list[int], second: list[int]) -> int:
    count = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        count += 1
    return count


class Conversation:
    """Follows one window as it is written, and puts in a header wherever a turn ends."""

    def __init__(
        self, headers: Headers, stop_tokens: Collection[int], longest_question: int
    ) -> None:
        self._headers = headers
        self._stop_tokens = stop_tokens
        self._longest_question = longest_question
        self._is_question = True
        self._turn: list[int] = []
        self._header_left: collections.deque[int] = collections.deque()

    def next_token(self, sampled: int) -> int:
        """The token to go on with, given the one that the model would write."""
        if self._header_left:
            return self._header_left.popleft()
        header = self._headers.after_question if self._is_question else self._headers.after_answer
        is_too_long = self._is_question and len(self._turn) >= self._longest_question
        if sampled in self._stop_tokens or is_too_long:
            self._header_left.extend(header)
            self._end_turn()
            return self._header_left.popleft()
        self._turn.append(sampled)
        # Where a turn ends without a stop token, as at [/INST], the model writes the header.
        if tuple(self._turn[-len(header) :]) == header:
            self._end_turn()
        return sampled

    def _end_turn(self) -> None:
        self._is_question = not self._is_question
        self._turn = []
