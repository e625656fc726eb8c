"""The peak memory of `jaxsparse prune --calibrate` on a random bfloat16 Llama of a billion weights.

    python -m benchmarks.large_model

It needs 5 GB of disk, and takes a few minutes on two cores.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from benchmarks import harness

VOCAB, WIDTH, MLP_WIDTH, DEPTH, HEADS, KEY_HEADS = 32000, 2048, 5632, 20, 32, 4
OPTIONS = "--pattern 2:4 --solver wanda --windows 4 --eval-windows 1"


def write_model(folder: Path) -> None:
    rng, key_width = np.random.default_rng(0), WIDTH // HEADS * KEY_HEADS
    pool = (0.02 * rng.standard_normal(2 * VOCAB * WIDTH, np.float32)).astype(jnp.bfloat16)

    def weight(rows: int, columns: int) -> np.ndarray:
        return pool[rng.integers(VOCAB * WIDTH) :][: rows * columns].reshape(rows, columns)

    ones = np.ones(WIDTH, jnp.bfloat16)
    tensors = {name: weight(VOCAB, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm"] = ones
    for index in range(DEPTH):
        block = {
            **{f"self_attn.{name}_proj": weight(WIDTH, WIDTH) for name in "qo"},
            **{f"self_attn.{name}_proj": weight(key_width, WIDTH) for name in "kv"},
            **{f"mlp.{name}_proj": weight(MLP_WIDTH, WIDTH) for name in ("gate", "up")},
            "mlp.down_proj": weight(WIDTH, MLP_WIDTH),
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), ones),
        }
        tensors |= {f"model.layers.{index}.{name}": array for name, array in block.items()}
    named = {f"{name}.weight": array for name, array in tensors.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
    }
    words = {"type": "WordLevel", "vocab": {str(i): i for i in range(VOCAB)}, "unk_token": "0"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text.txt").write_text(" ".join(map(str, rng.integers(VOCAB, size=5 * 512))))


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        model, output = Path(temporary) / "dense", Path(temporary) / "pruned"
        model.mkdir()
        write_model(model)
        command = [sys.executable, "-m", "jaxsparse"]
        paths = [str(model), "-o", str(output), "--calibrate", str(model / "text.txt")]
        subprocess.run([*command, "prune", *paths, *OPTIONS.split()], check=True)
        unit = 1 if sys.platform == "darwin" else 1024
        peak = unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e9
        subprocess.run([*command, "check", str(output), "--pattern", "2:4"], check=True)
        size = (model / "model.safetensors").stat().st_size / 1e9
    harness.record(
        "large_model",
        "Memory for a large model",
        f"The peak resident memory of `jaxsparse prune --calibrate TEXT {OPTIONS}`, on a random "
        "bfloat16 Llama of 1.01 billion weights.",
        [harness.Row("Peak memory", peak, "checkpoint", size, "GB")],
    )


if __name__ == "__main__":
    main()
