"""Trains word embeddings on a text file, prunes them, and trains on from a SQLite mask store.

    python -m examples.word_embeddings book.txt --store masks.sqlite

The model is skip-gram with negative sampling (Mikolov et al., 2013, arXiv:1310.4546).
"""

import argparse
import codecs
import collections
import dataclasses
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track

import jaxsparse as js

WINDOW, NEGATIVES, LEARNING_RATE = 4, 5, 0.1
PADDING = -1
Params = dict[str, jax.Array]
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Corpus:
    words: list[str]
    train: np.ndarray
    held_out: np.ndarray


def read_words(path: Path, encoding: str | None = None) -> list[str]:
    """The words of a file in lower case. It is UTF-8, unless it has a byte-order mark."""
    data = path.read_bytes()
    if encoding is None and data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    if encoding is None and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    advice = "Name its encoding, as in --encoding cp1252 or --encoding utf-16-le."
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} at byte {error.start}. {advice}"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters, so it is binary or misread. {advice}")
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
    text = text.translate({ord(character): _in_words(character) for character in set(text)})
    return [token.strip("'") for token in text.split() if any(map(str.isalpha, token))]


def _in_words(character: str) -> str:
    """Letters and their marks stay, invisible ones like soft hyphens go, and the rest separate."""
    category = unicodedata.category(character)
    if category == "Cf" and character != "\N{ZERO WIDTH SPACE}":
        return ""
    return character if category[0] in "LM" or character == "'" else " "


def make_corpus(tokens: Sequence[str], min_count: int) -> Corpus:
    """Numbers the words by falling frequency, drops rare ones, and holds out the last tenth."""
    words = [word for word, n in collections.Counter(tokens).most_common() if n >= min_count]
    numbers = {word: number for number, word in enumerate(words)}
    ids = np.array([numbers[token] for token in tokens if token in numbers], np.int32)
    if len(words) < 2 or len(ids) < 100:
        raise ValueError(
            f"Only {len(ids)} words of the text occur {min_count} times or more, and 100 are "
            "needed, not all alike. Use a longer text, or lower --min-count."
        )
    return Corpus(words, *np.split(ids, [len(ids) * 9 // 10]))


def batches(ids: np.ndarray, corpus: Corpus, size: int, seed: int) -> Iterator[Batch]:
    """Words, a neighbour of each, and random words. A neighbour past either end is padding."""
    rng = np.random.default_rng(seed)
    noise = np.bincount(corpus.train) ** 0.75
    # Common words say little about their neighbours, so they are drawn less often.
    weights = np.bincount(ids)[ids] ** -0.5
    noise_cdf, place_cdf = (np.cumsum(w) / w.sum() for w in (noise, weights))
    padded = np.pad(ids, WINDOW, constant_values=PADDING)
    while True:
        places = np.searchsorted(place_cdf[:-1], rng.random(size))
        offsets = rng.integers(1, WINDOW + 1, size) * rng.choice([-1, 1], size)
        others = np.searchsorted(noise_cdf[:-1], rng.random((size, NEGATIVES)))
        yield ids[places], padded[WINDOW + places + offsets], others


def loss(params: Params, words: jax.Array, neighbours: jax.Array, others: jax.Array) -> jax.Array:
    """Summed over the batch, so that a row's gradient does not shrink as the batch grows."""
    vectors = js.embedding.lookup(params["words"], words)
    real = jnp.einsum("bd,bd->b", vectors, js.embedding.lookup(params["contexts"], neighbours))
    fake = jnp.einsum("bd,bnd->bn", vectors, js.embedding.lookup(params["contexts"], others))
    losses = -jax.nn.log_sigmoid(real) - jax.nn.log_sigmoid(-fake).sum(1)
    return jnp.where(neighbours == PADDING, 0, losses).sum()


def train(
    params: Params, tx: optax.GradientTransformation, data: Iterator[Batch], steps: int
) -> Params:
    @jax.jit(donate_argnums=(0, 1))
    def step(params: Params, state: optax.OptState, batch: Batch) -> tuple:
        _, grads = js.embedding.value_and_grad(loss, ["words", "contexts"])(params, *batch)
        updates, state = tx.update(grads, state, params)
        return js.embedding.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in track(range(steps), "Training", transient=True, disable=not sys.stdout.isatty()):
        params, state = step(params, state, next(data))
    return params


def report(stage: str, params: Params, held_out: Batch) -> None:
    mean = float(jax.jit(loss)(params, *held_out)) / np.count_nonzero(held_out[1] != PADDING)
    density = float(js.density(params["words"]))
    print(f"{stage:<10} held-out loss {mean:.3f}, word table {density:.0%} dense")


def print_neighbours(table: np.ndarray, words: Sequence[str]) -> None:
    unit = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
    for row in np.unique(np.geomspace(len(words) / 100, len(words) / 10, 5).astype(int)):
        nearest = [words[i] for i in np.argsort(-unit @ unit[row])[:6] if i != row]
        print(f"  {words[row]}: {', '.join(nearest[:5])}")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="plain text, with spaces between its words")
    parser.add_argument("--encoding", help="of the text, if it is not UTF-8")
    parser.add_argument(
        "--store", type=Path, default="word_masks.sqlite", help="where to write the mask"
    )
    parser.add_argument("--sparsity", type=float, default=0.75, help="the share to prune")
    parser.add_argument("--steps", type=positive, default=1000, help="before and after pruning")
    parser.add_argument("--batch", type=positive, default=1024, help="pairs of words in a step")
    parser.add_argument("--width", type=positive, default=64, help="columns of the tables")
    parser.add_argument("--min-count", type=positive, default=5, help="drops rarer words")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    args = parser().parse_args(argv)
    if args.store.is_dir() or not args.store.parent.is_dir():  # Found out before the training.
        parser().error(f"--store is {args.store}, but it must be a file in a folder that exists.")
    try:
        # Each word keeps its own largest entries, so that rare words are not wiped out.
        pattern = js.Unstructured(args.sparsity, per_output=True)
        corpus = make_corpus(read_words(args.text, args.encoding), args.min_count)
    except (OSError, LookupError, ValueError) as error:
        parser().error(str(error))
    print(f"{len(corpus.train):,} words to train on, {len(corpus.words):,} different ones")
    data = batches(corpus.train, corpus, args.batch, seed=0)
    held_out = next(batches(corpus.held_out, corpus, 16 * args.batch, seed=1))
    shape = len(corpus.words), args.width
    start = np.random.default_rng(0).uniform(-0.5, 0.5, shape) / args.width
    params = {"words": jnp.asarray(start, jnp.float32), "contexts": jnp.zeros(shape)}
    report("untrained", params, held_out)

    params = train(params, js.embedding.adagrad(LEARNING_RATE, row_wise=True), data, args.steps)
    report("trained", params, held_out)

    rule = js.Rule(pattern, where="words", layout=js.Layout(inputs=1, outputs=0))
    params, masks = js.prune(params, rule)
    js.save_masks(args.store, {"word_table": masks["words"]}, kind="sqlite")
    report("pruned", params, held_out)

    # From here on only the store is needed, as it would be in another process.
    tx = js.embedding.adagrad(
        LEARNING_RATE / 4,
        row_wise=True,
        masks=args.store,
        names={"words": "word_table"},
        kind="sqlite",
    )
    params = train(params, tx, data, args.steps)
    report("retrained", params, held_out)
    print_neighbours(np.asarray(params["words"]), corpus.words)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show every word.
    main()
