import re

import numpy as np
import pytest

import jaxsparse as js
from examples.word_embeddings import main, read_words

TEXT = "The ‘café’ isn’t\r\nnai\u0308ve: co\u00adoperate, 42 हिंदी! \u2764\ufe0f"
WORDS = ["the", "café", "isn't", "naïve", "cooperate", "हिंदी"]


def test_trains_prunes_and_goes_on_from_the_store(tmp_path, capsys):
    rng = np.random.default_rng(0)
    topics = [[topic + letter for letter in "abcd"] for topic in "wxyz"]
    lines = [" ".join(rng.choice(topics[n % 4], 40)) for n in range(60)]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    store = tmp_path / "masks.sqlite"
    main([str(tmp_path / "text.txt"), f"--store={store}", "--steps=60", "--batch=64", "--width=8"])
    stages = re.findall(r"loss ([\d.]+), word table (\d+)% dense", capsys.readouterr().out)
    untrained, trained, pruned, retrained = (float(loss) for loss, _ in stages)
    assert trained < 0.6 * untrained
    assert retrained < pruned
    assert [density for _, density in stages] == ["100", "100", "25", "25"]
    assert np.asarray(js.load_masks(store)["word_table"]).sum(1).tolist() == [2] * 16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_reads_words(tmp_path, encoding):
    (tmp_path / "text.txt").write_bytes(TEXT.encode(encoding))
    assert read_words(tmp_path / "text.txt") == WORDS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_unmarked_encoding_is_asked_for(tmp_path, encoding):
    (tmp_path / "text.txt").write_bytes("a café b".encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        read_words(tmp_path / "text.txt")
    assert read_words(tmp_path / "text.txt", encoding) == ["a", "café", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Use a longer text"),
        (["--sparsity=80"], "0.8"),
        (["--steps=0"], "less than 1"),
        (["--store=no/masks.sqlite"], "a folder that exists"),
    ],
)
def test_bad_input_is_explained(tmp_path, capsys, options, message):
    (tmp_path / "text.txt").write_text("too short")
    with pytest.raises(SystemExit):
        main([str(tmp_path / "text.txt"), *options])
    assert message in capsys.readouterr().err
