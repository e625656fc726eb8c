"""Prunes a GPT-2 or a Llama on a text file, and saves a model that `transformers` loads.

python -m examples.language_models.prune distilbert/distilgpt2 text.txt pruned/ --pattern 2:4
"""

import argparse
import functools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxsparse as js

SOLVERS = {"admm": js.ADMM(), "sparsegpt": js.SparseGPT(), "wanda": js.Wanda()}


def prune(args: argparse.Namespace) -> None:
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        raise ValueError(f"{args.output} already holds something. Choose a new or empty folder.")
    model, params = js.models.load(args.model)
    calibration, evaluation = read_windows(args, model)
    args.output.mkdir(parents=True, exist_ok=True)  # If this fails, no work is lost yet.
    print(f"Perplexity before: {js.models.perplexity(model.logits, params, evaluation):.3f}")

    result = js.one_shot(
        model.logits,
        params,
        calibration[:, None],  # Batches of one window.
        js.Rule(args.pattern, exclude=model.head),
        solver=SOLVERS[args.solver],
        offload=args.offload,
    )
    js.models.save(model, result.params, args.output)
    js.save_masks(args.output / "masks.safetensors", result.masks)
    print(result)

    # Measuring what was saved includes any rounding to the checkpoint's dtype.
    model, params = js.models.load(args.output)
    print(f"Perplexity after: {js.models.perplexity(model.logits, params, evaluation):.3f}")


def read_windows(args: argparse.Namespace, model: js.models.LanguageModel) -> list[np.ndarray]:
    """The windows to calibrate on, and others to evaluate on."""
    read = functools.partial(model.read_windows, length=args.length, encoding=args.encoding)
    if args.eval_text is None or args.eval_text.samefile(args.text):
        return np.split(read(args.text, args.windows + args.eval_windows), [args.windows])
    return [read(args.text, args.windows), read(args.eval_text, args.eval_windows)]


def pattern(word: str) -> js.Pattern:
    try:
        if ":" in word:
            return js.NM(*map(int, word.split(":", 1)))
        return js.Unstructured(float(word[:-1]) / 100 if word.endswith("%") else float(word))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"give 2:4, 0.5 or 50%, not {word!r}: {error}") from None


def count(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {word!r}")
    return int(word)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("text", type=Path, help="plain text to calibrate on")
    add("output", type=Path, help="a new folder for the pruned model")
    add("--pattern", type=pattern, default="0.5", help="such as 2:4 or 70%% (default: 50%%)")
    add("--solver", type=str.lower, choices=SOLVERS, default="admm", help="(default: admm)")
    add("--eval-text", type=Path, help="text for perplexity (default: what follows in TEXT)")
    add("--windows", type=count, default=32, help="windows to calibrate on (default: 32)")
    add("--eval-windows", type=count, default=40, help="windows for perplexity (default: 40)")
    add("--length", type=count, default=512, help="tokens in a window (default: 512)")
    add("--encoding", default="utf-8", help="of the text (default: UTF-8)")
    add("--offload", action="store_true", help="keep activations in host memory")
    args = parser.parse_args(argv)
    if not sys.stderr.isatty():  # A log file gets a line for each layer, in place of the bar.
        logging.basicConfig(format="%(message)s")
        logging.getLogger("jaxsparse").setLevel(logging.INFO)
    try:
        prune(args)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
