"""Prunes a GPT-2 or a Llama on a text file, and saves a model that `transformers` loads.

python -m examples.language_models.prune distilbert/distilgpt2 text.txt pruned/ --pattern 2:4

`jaxsparse prune --calibrate` is the same recipe, with a flag for each of its options.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jaxsparse as js


def pattern(text: str) -> js.Pattern:
    if ":" in text:
        n, m = text.split(":")
        return js.NM(int(n), int(m))
    return js.Unstructured(float(text))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="text to calibrate on")
    parser.add_argument("output", type=Path, help="a new or empty folder for the pruned model")
    parser.add_argument("--pattern", type=pattern, default="0.5", help="such as 2:4 or 0.7")
    parser.add_argument("--length", type=int, help="tokens in a window (default: 512)")
    args = parser.parse_args(argv)
    # `save` would find these faults too, but only after the work.
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.output).close()
    except OSError as error:
        parser.error(f"Cannot write to {args.output}: {error.strerror}. Choose another folder.")
    if any(args.output.iterdir()):
        parser.error(f"{args.output} already holds something. Choose a new or empty folder.")

    model, params = js.models.load(args.model)
    text = js.models.TextOptions(args.text, length=args.length)
    result = js.models.prune(model, params, text, pattern=args.pattern)
    js.models.save(result.model, result.params, args.output)
    js.save_masks(args.output / "masks.safetensors", result.masks)
    print(result)


if __name__ == "__main__":
    main()
