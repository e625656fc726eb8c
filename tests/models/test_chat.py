"""Conversations: read from files through the chat template, and written by the model within it."""

import json
import re

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.models.calibration import TextNeeds, gather_text
from jaxsparse.models.chat_template import read_template
from jaxsparse.models.chat_turns import Conversation, chat_headers
from tests.models.helpers import copy_model, edit_config, edit_tokenizer
from tests.models.make_chat_references import (
    MESSAGES,
    REFERENCES,
    TEMPLATES,
    TOOLS,
    WORDS,
    write_tokenizer,
)

EXPECTED = json.loads(REFERENCES.read_text())
KEY = jax.random.key(0)


@pytest.fixture
def load(tmp_path):
    """Loads a tiny Llama with this template, which stops at this token."""
    folder = copy_model("llama", tmp_path)
    (folder / "generation_config.json").unlink(missing_ok=True)

    def load(template, stop="<end>"):
        write_tokenizer(folder, TEMPLATES.get(template, template))
        edit_config(folder, {"bos_token_id": 1, "eos_token_id": WORDS.index(stop)})
        return js.models.load(folder, host=True)

    return load


@pytest.fixture
def chats(tmp_path):
    """Writes records as JSON Lines."""

    def chats(*records):
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        return tmp_path / "chats.jsonl"

    return chats


def words(ids):
    return " ".join(WORDS[each] for each in ids)


@pytest.mark.parametrize("name", TEMPLATES)
def test_messages_give_the_text_and_the_ids_of_transformers(load, chats, name):
    model, _ = load(name)
    assert read_template(model.folder).render(MESSAGES, tools=TOOLS) == EXPECTED[name]["text"]
    record = {"messages": MESSAGES, "tools": TOOLS}
    ids = EXPECTED[name]["ids"]
    assert model.read_windows(chats(record), length=len(ids)).tolist() == [ids]


def test_the_template_has_three_places_and_the_messages_three_forms(load, chats):
    model, _ = load("Not this one.")
    ids = EXPECTED["turns"]["ids"]
    config = model.folder / "tokenizer_config.json"
    named = [{"name": "tools", "template": "No."}, {"name": "default"}]
    named[1]["template"] = TEMPLATES["turns"]
    config.write_text(json.dumps({"chat_template": named}))
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]
    file = chats({"messages": MESSAGES}, {"Messages": parts, "text": None})
    assert model.read_windows(file, length=len(ids)).tolist() == [ids, ids]

    config.write_text(json.dumps({"chat_template": "Not this one."}))
    (model.folder / "chat_template.jinja").write_text(TEMPLATES["turns"])
    file = chats({"turns": MESSAGES, "text": "w20"})
    assert model.read_windows(file, length=len(ids), column="turns").tolist() == [ids]


def test_a_window_has_one_start_token(load, chats):
    model, _ = load("brackets")
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    single = [start, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    edit_tokenizer(model.folder, {"post_processor": processor})
    ids = EXPECTED["brackets"]["ids"]
    assert model.prompt_start == (1,)
    assert model.read_windows(chats({"messages": MESSAGES}), 1, len(ids)).tolist() == [ids]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, MESSAGES, "it holds messages, but the model in .* has no chat template"),
        ("turns", "Hello", 'line 2, the messages are "Hello". Give a list'),
        ("turns", [{"from": "human", "value": "Hi"}], "line 2, the message .* has no role"),
        ("turns", [{"role": "user", "content": [{"type": "image"}]}], "line 2, .* not text"),
        ("brackets", [{"role": "tool", "content": ""}], r"line 2, .* fails \(No such role.\)"),
        ("{% for %}", MESSAGES, "tokenizer_config.json: its chat template is not valid"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, "line 2, .* is unsafe"),
    ],
)
def test_what_cannot_be_rendered_is_named(load, chats, template, messages, cause):
    model, _ = load(template)
    with pytest.raises(js.FileFormatError, match=cause):
        model.read_windows(chats({"text": "w20"}, {"messages": messages}), length=2)


def test_a_chat_model_is_one_that_stops_where_its_template_ends_an_answer(load):
    headers = chat_headers(load("turns")[0], None)
    assert list(map(words, headers)) == [
        "<turn> system w13 <end> <turn> user",
        "<end> <turn> assistant",
        "<end> <turn> user",
    ]
    assert chat_headers(load("turns")[0], False) is None
    base, _ = load("turns", stop="</s>")
    assert chat_headers(base, None) is None
    assert chat_headers(base, True) == headers
    assert chat_headers(load(None)[0], None) is None


@pytest.mark.parametrize(
    ("template", "length", "message"),
    [
        (None, 32, "no tokenizer.json with a chat template"),
        ("<turn> w13", 32, "leaves out a message's content. .*--no-chat"),
        ("{% for m in messages %}{{ m.content }} {% endfor %}", 32, "does not mark every turn"),
        ("turns", 11, "takes 9 tokens, .* longer --length"),
    ],
)
def test_chats_that_cannot_be_written_are_refused(load, template, length, message):
    with pytest.raises(ValueError, match=message):
        js.models.sample_windows(*load(template), 2, length, key=KEY, chat=True)


def test_a_header_comes_once_whoever_ends_the_turn(load):
    model, _ = load("brackets", stop="</s>")
    conversation = Conversation(chat_headers(model, None), model.stop_tokens, longest_question=3)
    sampled = "w14 [/ Q] w15 </s> w31 w16 </s> w31 </s> w31 w17 w18 w19 w31 w31 w20"
    written = "w14 [/ Q] w15 </s> [Q] w16 [/ Q] </s> [Q] w17 w18 w19 [/ Q] w20"
    assert words(conversation.next_token(WORDS.index(word)) for word in sampled.split()) == written


def test_a_chat_model_writes_turns_in_every_window(load):
    model, params = load("turns")
    options = js.models.TextOptions(windows=6, eval_windows=2, length=48)
    text = gather_text(model, params, options, TextNeeds(), offload=False, progress=False)
    assert text.own_is_chat
    for window in np.concatenate([text.calibration[None], text.held_out[None]]):
        assert words(window).startswith("<turn> system w13 <end> <turn> user")
        roles = re.findall(r"<end> (\S+ \S+)", words(window))
        assert len(roles) >= 2
        assert roles == (["<turn> user", "<turn> assistant"] * 12)[: len(roles)]


def test_the_model_goes_on_from_rewritten_ids(load):
    model, params = load(None)
    forced = iter([[20], [21]])
    cache = model.empty_cache(1, 4)
    steps = js.models.stream(
        model.decode, params, [[1]], cache, 3, rewrite=lambda ids: next(forced, ids)
    )
    likeliest = jax.jit(model.logits)(params, np.array([[1, 20, 21]]))[0, -1].argmax()
    assert np.concatenate(list(steps)).tolist() == [20, 21, likeliest]
