"""The dense baseline of `benchmarks.encoder_speed`: torch.onnx, then ONNX Runtime's optimizer.

Run as `python encoder_speed_peer.py MODEL FUSED.onnx PLAIN.onnx`. The second file has plain norms
in place of SkipLayerNormalization, which is slower on some CPUs. It prints how many attention
layers were fused in each, and needs transformers, onnx and onnxruntime.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from onnxruntime.transformers import optimizer
from onnxruntime.transformers.fusion_options import FusionOptions


def main() -> None:
    name, fused_path, plain_path = sys.argv[1:4]
    # The optimizer does not recognize the graph of the default attention, "sdpa".
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )
    ids = torch.ones(2, 8, dtype=torch.long)
    mask = torch.ones_like(ids).tril(6)
    inputs = ["input_ids", "attention_mask"]
    with tempfile.TemporaryDirectory() as folder:
        exported = str(Path(folder, "model.onnx"))
        torch.onnx.export(
            model.eval(),
            (ids, mask),
            exported,
            input_names=inputs,
            output_names=["logits"],
            dynamic_axes={each: {0: "batch", 1: "length"} for each in inputs},
            opset_version=17,
            dynamo=False,
        )
        config = model.config
        attention_layers = []
        for path in (fused_path, plain_path):
            options = FusionOptions("bert")
            options.enable_skip_layer_norm = options.enable_bias_skip_layer_norm = (
                path == fused_path
            )
            optimized = optimizer.optimize_model(
                exported, "bert", config.num_attention_heads, config.hidden_size, options
            )
            optimized.save_model_to_file(path)
            attention_layers.append(optimized.get_fused_operator_statistics()["Attention"])
    print(json.dumps(attention_layers))


if __name__ == "__main__":
    main()
