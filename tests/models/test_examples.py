import os
from pathlib import Path

import pytest

import jaxsparse as js
from jaxsparse.models.examples import Example, read_examples
from jaxsparse.models.text import TextFile


def read(tmp_path, name, content, most=None, **options):
    (tmp_path / name).write_bytes(content.encode())
    return read_examples(TextFile(tmp_path / name, **options), most)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a, b", "text_pair": "c", "label": "no", "score": "1"}'),
        ("a.csv", 'text,text_pair,label,score\n"a, b",c,no,1\n'),
        ("a.csv", "\ufeff\r\nText;Text pair;Label;Score\r\na, b ; c;no;1\r\n;;;\r\n"),
        ("a.tsv", "score\tlabel\ttext_pair\ttext\n1\tno\tc\ta, b"),
        ("a.txt", "text\ttext_pair\tlabel\tscore\na, b\tc\tno\t1"),
        ("a.txt", '"text","text_pair","label","score"\n"a, b","c","no","1"'),
    ],
)
def test_each_format_gives_the_same_example(tmp_path, name, content):
    assert read(tmp_path, name, content) == [Example("a, b", "c", "no", "1")]
    assert TextFile(tmp_path / name).has_records()


def test_plain_text_has_an_example_on_each_line(tmp_path):
    content = '\ufeffText, sound and light \r\n\r\n"b\r\nc\r\n'
    examples = read(tmp_path, "a.txt", content, most=2)
    assert examples == [Example("Text, sound and light"), Example('"b')]
    assert [example.line for example in examples] == [1, 3]
    assert not TextFile(tmp_path / "a.txt").has_records()


@pytest.mark.parametrize(
    "texts",
    [['"No," he said.', '"Yes"'], ['"It opens', "between", 'and ends"'], ["a", '"never ends']],
)
def test_a_tsv_may_have_bare_quotes(tmp_path, texts):
    content = "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    examples = read(tmp_path, "a.tsv", content, column="sentence")
    assert [example.text for example in examples] == texts


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs a name for a pipe")
def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"text\tlabel\na\t0\n")
    os.close(writing)
    file = TextFile(Path(f"/dev/fd/{reading}"))
    assert not file.has_records()
    assert read_examples(file) == [Example("a", label="0")]
    os.close(reading)


def test_a_second_text_is_read_from_any_column_and_never_dropped_in_silence(tmp_path):
    content = "genre\tsentence1\tsentence2\tscore\nmain news\tA man sings\tHe is singing\t4\n"
    examples = read(tmp_path, "a.tsv", content, column="sentence1", pair_column="sentence2")
    assert examples == [Example("A man sings", "He is singing", score="4")]
    with pytest.warns(UserWarning, match="text in 'sentence2' is not read.*--pair-column"):
        read(tmp_path, "a.tsv", content, column="sentence1")
    with pytest.raises(js.FileFormatError, match="no field 'second'"):
        read(tmp_path, "a.tsv", content, column="sentence1", pair_column="second")
    with pytest.raises(ValueError, match="the field of the first text"):
        read(tmp_path, "a.tsv", content, column="sentence1", pair_column="sentence1")
    with pytest.raises(js.FileFormatError, match="plain text"):
        read(tmp_path, "a.txt", "A man sings", pair_column="sentence2")


def test_a_null_text_is_left_out(tmp_path):
    with pytest.warns(UserWarning, match="line 1 has no text, and will be left out"):
        assert read(tmp_path, "a.jsonl", '{"text": null}\n{"text": "a"}') == [Example("a")]


def test_missing_cells_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="a.csv: line") as caught:
        examples = read(tmp_path, "a.csv", "text,text_pair\na,b\n,c\nd,\ne,\n")
    assert examples == [Example("a", "b"), Example("d"), Example("e")]
    assert "line 3 has no text," in str(caught[0].message)
    assert "line 4 and 1 more have no text_pair" in str(caught[1].message)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.csv", "text,label,label\na,0,1\n", "two columns are named 'label'"),
        ("a.csv", "Reviews,\ntext,label\na,0\n", "first row must name its columns"),
        ("a.txt", "good\t1\nbad\t0\n", "each line has 1 tab, so it seems to be a table"),
        ("a.txt", "sentence\tlabel\ngood\t1\n", "'sentence', 'label'.*--column.*--pair-column"),
        ("a.jsonl", '{"text": "a", "text_pair": [1]}', r"'text_pair' in line 1 is \[1\]"),
    ],
)
def test_a_file_without_examples_is_named(tmp_path, name, content, cause):
    with pytest.raises(js.FileFormatError, match=cause):
        read(tmp_path, name, content)
