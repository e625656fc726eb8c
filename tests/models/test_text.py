import codecs

import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.models.text import read_text
from tests.models.helpers import copy_model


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
        ("café".encode("cp1252"), "not utf-8 text.*--encoding"),
        ("cafe".encode("utf-16"), "not utf-8 text.*--encoding"),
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
