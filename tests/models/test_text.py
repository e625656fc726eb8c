import codecs
import dataclasses
import json

import jax
import numpy as np
import pytest
import tokenizers

import jaxsparse as js
from jaxsparse.models.calibration import with_repeats
from jaxsparse.models.text import TextFile, read_text
from tests.models.helpers import WORDS, add_special_tokens, copy_model, edit_tokenizer


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("café\nau lait\n".encode(), "utf-8"),
        (codecs.BOM_UTF8 + "café\r\nau lait\r\n".encode(), "utf-8"),
        ("café\rau lait\r".encode("utf-16"), "utf-16"),
        ("café\r\nau lait\r\n".encode("cp1252"), "cp1252"),
    ],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, content, encoding):
    (tmp_path / "text").write_bytes(content)
    assert read_text(tmp_path / "text", encoding) == "café\nau lait\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("café".encode("cp1252"), "not utf-8 text.*--encoding cp1252 or utf-16"),
        ("cafe".encode("utf-16"), "not utf-8 text.*--encoding cp1252 or utf-16"),
        ("cafe".encode("utf-16-le"), "NUL bytes.*--encoding"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_that_is_not_text_is_named(tmp_path, content, cause):
    (tmp_path / "notes").write_bytes(content)
    with pytest.raises(js.FileFormatError, match=f"notes: .*{cause}"):
        read_text(tmp_path / "notes")


def test_windows_are_the_start_of_the_whole_text(tmp_path):
    model, _ = js.models.load(copy_model("gpt2", tmp_path))
    text = tmp_path / "text.txt"
    ids = np.array([int(word[1:]) for word in text.read_text().split()])
    np.testing.assert_array_equal(model.read_windows(text, 2, 12), ids[:24].reshape(2, 12))
    np.testing.assert_array_equal(model.read_windows(text, length=12), ids[:72].reshape(6, 12))
    assert model.tokenizer.decode([3, 4]).replace(" ", "") == "w3w4"


def test_perplexity_is_the_exponential_of_the_mean_loss():
    chances = np.log(np.array([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0.25, 0.25, 0.5]], "f"))
    found = js.models.perplexity(lambda table, ids: table[ids], chances, [[0, 1, 2], [2, 2, 0]])
    assert found == pytest.approx((0.25 * 0.125 * 0.5 * 0.25) ** -0.25)


def text_of(path, column=None):
    return "".join(TextFile(path, column=column).pieces())


RECORDS = '{"id": 1, "text": "a, \\"b\\"\\nc"}\r\n\r\n{"text": ""}\n{"text": "caf\\u00e9\u2028"}'


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("data.jsonl", RECORDS, None),
        ("data.JSONL", "\ufeff\n" + RECORDS.replace("text", "body"), "body"),
        ("unnamed", RECORDS, None),
        ("data.csv", 'id,text\r\n1,"a, ""b""\r\nc"\r\n,\r\n2,café\u2028\r\n', None),
        ("data.csv", 'ID; Text\n1; "a, ""b""\nc"\n  \n2; café\u2028\n', None),
        ("data.tsv", 'body\tlabel\n"a, ""b""\nc"\t0\ncafé\u2028\t1', "body"),
    ],
)
def test_records_are_read_by_their_text_and_joined_by_blank_lines(tmp_path, name, content, column):
    (tmp_path / name).write_bytes(content.encode())
    assert text_of(tmp_path / name, column) == 'a, "b"\nc\n\ncafé\u2028'


def test_a_record_may_be_a_whole_book(tmp_path):
    book = "word " * 300_000
    (tmp_path / "books.jsonl").write_text(json.dumps({"text": book}))
    (tmp_path / "books.csv").write_text(f"text\n{book}\n")
    assert text_of(tmp_path / "books.jsonl") == text_of(tmp_path / "books.csv") == book


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2 has no field 'text'.*'body'.*--column"),
        ("a.jsonl", '{"text": 1}', "'text' in line 1 is 1, not text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"}]', "line 1 is no JSON object"),
        ("a.csv", "id,Body\n1,a", "fields are 'id', 'Body'"),
        ("a.csv", "id,text\n1,a, b", "line 2 .*3 fields, not 2"),
        ("a.csv", 'text\n"a\nb', "Check its quotes"),
    ],
)
def test_a_bad_record_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(js.FileFormatError, match=cause):
        text_of(tmp_path / name)


@pytest.mark.parametrize(
    ("template", "start"), [("w1 $", [1]), ("w0 w5 $ w2", [0, 5]), ("$ w0", [])]
)
def test_windows_start_as_prompts_do(tmp_path, template, start):
    folder = copy_model("gpt2", tmp_path)
    add_special_tokens(folder, template)
    model, _ = js.models.load(folder, host=True)
    ids = [WORDS.index(word) for word in (tmp_path / "text.txt").read_text().split()]
    size = 8 - len(start)
    expected = [start + ids[:size], start + ids[size : 2 * size]]
    assert model.read_windows(tmp_path / "text.txt", 2, 8).tolist() == expected


def test_the_models_own_windows_go_on_from_the_start_of_a_prompt(tmp_path):
    folder = copy_model("gpt2", tmp_path)
    add_special_tokens(folder, "w7 $")
    model, params = js.models.load(folder)
    key = jax.random.key(0)
    windows = js.models.sample_windows(model, params, 3, 8, key=key)
    args = model.decode, params, [[7]] * 3, model.empty_cache(3, 8), 7
    written = js.models.generate(*args, temperature=1.0, key=jax.random.split(key, 1)[0])
    np.testing.assert_array_equal(windows, np.insert(written, 0, 7, axis=1))


@pytest.mark.parametrize("start", [(), (7,)])
def test_each_text_in_a_window_follows_a_start_token(tmp_path, start):
    folder = copy_model("gpt2", tmp_path)
    if start:
        add_special_tokens(folder, "w7 $")
    model, params = js.models.load(folder)
    model = dataclasses.replace(model, start_token=7)
    key = jax.random.key(0)
    alone = js.models.sample_windows(model, params, 6, 4, key=key).tolist()
    windows = js.models.sample_windows(model, params, 2, 11, key=key, texts=3)
    for window, (first, *later) in zip(windows.tolist(), [alone[:3], alone[3:]], strict=True):
        second, third = later if start else ([7, *text[:3]] for text in later)
        assert window == [*first, *second, *third[:3]]
    with pytest.raises(ValueError, match="8 texts leave no room in a window of 8 tokens"):
        js.models.sample_windows(model, params, 2, 8, key=key, texts=8)


def test_a_tenth_of_the_passages_repeat_an_earlier_one_of_their_window():
    windows = np.arange(64 * 512).reshape(64, 512)
    repeated = with_repeats(windows, seed=0)
    changed = (repeated != windows).reshape(64, 32, 16)
    assert changed.mean() == pytest.approx(0.1, abs=0.02)
    for row, passage in np.argwhere(changed.any(axis=2)):
        start = 16 * passage
        earlier = np.lib.stride_tricks.sliding_window_view(repeated[row, 1:start], 16)
        assert (earlier == repeated[row, start : start + 16]).all(axis=1).any()


def test_a_few_windows_are_those_of_the_whole_text_but_need_only_its_start(tmp_path):
    folder = copy_model("gpt2", tmp_path)
    # Tokens of 1 to 16 letters, with no spaces at which a cut would be safe.
    runs = ["a" * 2**power for power in range(5)]
    vocab = {token: index for index, token in enumerate([*runs, "b"])}
    merges = [[run, run] for run in runs[:-1]]
    bpe = {"type": "BPE", "vocab": vocab, "merges": merges}
    edit_tokenizer(folder, {"model": bpe, "truncation": None})
    text = "b".join("a" * n for n in np.random.default_rng(0).integers(1, 300, 1000))
    whole = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = list((whole.compile() if hasattr(whole, "compile") else whole).encode(text).ids)

    (tmp_path / "long.txt").write_bytes(f"{text}\n{text}".encode() + b"\xff is never read")
    model, _ = js.models.load(folder, host=True)
    assert model.read_windows(tmp_path / "long.txt", 50, 16).ravel().tolist() == ids[:800]


def test_a_tokenizer_with_an_unknown_part_is_named(tmp_path):
    folder = copy_model("gpt2", tmp_path)
    edit_tokenizer(folder, {"normalizer": {"type": "FromTheFuture"}})
    model, _ = js.models.load(folder, host=True)
    with pytest.raises(js.FileFormatError, match=r"tokenizer\.json: it is not a tokenizer"):
        model.tokenizer.encode("w1")


@pytest.mark.parametrize("bad", [-100, 3])
def test_perplexity_refuses_an_id_outside_the_vocabulary(bad):
    with pytest.raises(ValueError, match=f"id {bad} is outside the model's vocabulary, 0 to 2"):
        js.models.perplexity(lambda table, ids: table[ids], np.eye(3, dtype="f"), [[0, 1, bad]])


def test_perplexity_is_never_nan():
    params = {"table": np.full((3, 3), np.nan, "f")}
    with pytest.raises(ValueError, match="NaN or infinity in table"):
        js.models.perplexity(lambda params, ids: params["table"][ids], params, [[0, 1]])
