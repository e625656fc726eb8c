"""Writes `tests/data/language_models/chats.json`: what transformers makes of a few conversations.

It needs transformers, and no JAX: `python -m tests.models.make_chat_references`.
"""

import json
import tempfile
from pathlib import Path

REFERENCES = Path(__file__).parents[1] / "data" / "language_models" / "chats.json"
SPECIAL = ["<unk>", "<s>", "</s>", "<turn>", "<end>"]
WORDS = [*SPECIAL, "user", "assistant", "system", "yes", "no", "[Q]", "[/", "Q]"]
WORDS += [f"w{index}" for index in range(len(WORDS), 32)]

TEMPLATES = {
    # Every turn has a header and ends with the same token.
    "turns": (
        "{% if messages[0].role != 'system' %}<turn> system w13 <end> {% endif %}"
        "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}<turn> assistant {% endif %}"
    ),
    # A question ends with ordinary tokens.
    "brackets": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %} [Q] {{ m.content | trim }} [/ Q]"
        "{% elif m.role == 'assistant' %} {{ m.content }} {{ eos_token }}"
        "{% else %}{{ raise_exception('No such role.') }}{% endif %}{% endfor %}"
    ),
    "helpers": (
        "{% set ns = namespace(year=strftime_now('%Y')) %}\n"
        "{{ ns.year | length }} {{ tools | tojson(indent=1) }}\n"
        "  {% for m in messages %}\n"
        "    {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "  {% endfor %}\n"
    ),
}
TOOLS = [{"name": "<café>", "description": "a & b"}]
MESSAGES = [
    {"role": "user", "content": "w14 w15 "},
    {"role": "assistant", "content": "w16"},
    {"role": "user", "content": "w17"},
    {"role": "assistant", "content": "w18 w19"},
]


def write_tokenizer(folder, template):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": i, "content": word, "special": True, **flags} for i, word in enumerate(SPECIAL)]
    vocab = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    }
    end = {"__type": "AddedToken", "content": "</s>", "special": True, **flags}
    config = {"bos_token": "<s>", "eos_token": end, "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main():
    import transformers  # Not at the top, since the tests import this file.

    found = {}
    for name, template in TEMPLATES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(Path(folder), template)
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        text = tokenizer.apply_chat_template(MESSAGES, tools=TOOLS, tokenize=False)
        ids = tokenizer.apply_chat_template(MESSAGES, tools=TOOLS)["input_ids"]
        found[name] = {"text": text, "ids": ids}
    REFERENCES.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
