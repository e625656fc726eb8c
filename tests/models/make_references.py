"""Writes the tiny Mistral and Qwens of `tests/data/language_models`, and all the logits there.

It needs PyTorch and transformers, and no JAX: `python tests/models/make_references.py`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data" / "language_models"
SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
}
MODELS = {
    "mistral": {"sliding_window": 3},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"attention_bias": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
}


def main():
    import torch  # Not at the top, since pytest imports this file for its doctests.
    import transformers

    def logits(folder, ids):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model.eval()(torch.tensor(ids).long()).logits.detach().numpy()

    found = dict(np.load(DATA / "logits.npz"))
    for name, options in MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name.partition("-")[0], **SIZES, **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():  # Biases start at 0 and norms at 1, which hides faults.
            weight.data.normal_(0, 0.5)
        model.save_pretrained(DATA / name)
        found[name] = logits(DATA / name, found["ids"])
    for name, edit in json.loads((DATA / "config_edits.json").read_text("utf-8")).items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = shutil.copytree(DATA / edit["model"], Path(temporary) / "model")
            config = json.loads((folder / "config.json").read_text("utf-8"))
            config = {key: config[key] for key in config.keys() - edit["drop"]} | edit["set"]
            (folder / "config.json").write_text(json.dumps(config), "utf-8")
            found[name] = logits(folder, found["ids"])
    np.savez_compressed(DATA / "logits.npz", **found)


if __name__ == "__main__":
    main()
