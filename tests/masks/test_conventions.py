"""What the default registry makes of the names and shapes in real checkpoints."""

import jax
import pytest

import jaxsparse as js


def verdict(shapes):
    """The first leaf's role, or for a weight its axes. A question mark stands for a doubt."""
    params = {path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in shapes.items()}
    path = next(iter(shapes))
    info = js.Registry().describe_tree(params)[path]
    if info.role != "weight":
        return info.role
    axes = info.layout.resolve(len(shapes[path]))
    if info.doubt:
        return "stack ?" if axes.stack else "?"
    names = dict(zip(("stack", "window", "in", "out"), axes, strict=True))
    by_axis = {axis: name for name, group in names.items() for axis in group}
    return " ".join(by_axis[axis] for axis in sorted(by_axis))


def layer(path, shape, bias):
    return {path: shape, path.removesuffix("kernel").removesuffix("weight") + "bias": bias}


PYTORCH = [
    ("out in", layer("bert.encoder.layer.0.attention.self.query.weight", (8, 8), (8,))),
    ("out in", {"encoder.block.0.layer.1.DenseReluDense.wi_0.weight": (16, 8)}),
    ("out in", {"embed_out.weight": (32, 8)}),
    ("out in", layer("albert.encoder.embedding_hidden_mapping_in.weight", (16, 8), (16,))),
    ("out in", layer("time_embed.0.weight", (16, 8), (16,))),
    ("out in", layer("ada_norm.1.weight", (16, 8), (16,))),
    ("out in", {"norm_proj.weight": (16, 8)}),
    ("out in window window", {"layer2.0.downsample.0.weight": (16, 8, 1, 1)}),
    ("out in window window", layer("patch_embeddings.projection.weight", (8, 3, 16, 16), (8,))),
    ("out in window", layer("net.0.weight", (8, 4, 3), (8, 1))),
    ("out in window", layer("mixer.conv1d.weight", (8, 1, 4), (8, 1))),
    ("embedding", {"bert.embeddings.token_type_embeddings.weight": (2, 8)}),
    ("embedding", {"shared.weight": (32, 8)}),
    ("embedding", {"SelfAttention.relative_attention_bias.weight": (32, 8)}),
    ("embedding", {"tok_emb.weight": (32, 8)}),
    ("unknown", {"vit.embeddings.cls_token": (1, 1, 8)}),
    ("other", {"mlp.up_proj.weight_scale_inv": (2, 2)}),
    ("other", layer("net.1.weight", (8, 4, 4), (8, 4, 4))),
    ("?", {"h.0.crossattention.q_attn.weight": (8, 8)}),
    ("?", layer("fc.weight", (8, 16), (16,))),
    ("?", layer("mask_decoder.upscale_conv1.weight", (16, 4, 2, 2), (4,))),
    ("?", {"decoder.transposed_conv.weight": (8, 8, 2, 2)}),
    ("stack ?", layer("blocks.up.weight", (3, 16, 8), (3, 16))),
    ("stack ?", {"blocks.up.weight": (3, 16, 8), "blocks.norm.weight": (3, 8)}),
    ("stack ?", {"block_sparse_moe.input_linear.weight": (4, 16, 8)}),
    ("stack ?", {"cells.weight_ih": (3, 16, 8)}),
]
FLAX = [
    ("window window in out", {"stem/kernel": (7, 7, 4, 8)}),
    ("window window in out", {"embedding/kernel": (16, 16, 3, 8)}),
    ("window window in out", {"branch/kernel": (1, 17, 4, 8)}),
    ("window window in out", layer("query/kernel", (1, 1, 8, 4), (4,))),
    ("window window in out", {"Conv_0/kernel": (3, 3, 3, 3), "BatchNorm_0/scale": (3,)}),
    ("stack window window in out", {"Conv_0/kernel": (5, 3, 3, 8, 8), "BatchNorm_0/scale": (5, 8)}),
    ("in out out", {"query/kernel": (8, 2, 4), "key/kernel": (8, 1, 4), "out/kernel": (2, 4, 8)}),
    ("in out out", {"query/kernel": (8, 2, 4), "key/kernel": (8, 2, 4)}),
    ("other", {"layers/attention_norm/kernel": (3, 8)}),
    ("?", layer("ConvTranspose_0/kernel", (3, 3, 4, 8), (4,))),
    ("stack ?", {"attn/query/kernel": (3, 8, 8), "attn/out/kernel": (3, 8, 8)}),
    ("stack ?", {"mlp/out/kernel": (3, 16, 8), "mlp/up/kernel": (3, 8, 16)}),
    ("stack ?", {"h/attn/query/kernel": (3, 8, 8), "h/norm/scale": (3, 8)}),
    ("stack ?", {"layers/q_proj/kernel": (3, 64, 4, 16)}),
    ("stack ?", {"layers/q_proj/kernel": (3, 8, 2, 4), "layers/norm/scale": (3, 8)}),
    ("stack ?", {"Dense_0/kernel": (8, 3, 16), "Dense_1/kernel": (16, 3, 8), "n/scale": (8, 3)}),
    ("stack ?", {"Conv_0/kernel": (3, 5, 3, 8, 8), "BatchNorm_0/scale": (8, 5)}),
    ("stack in out", {"h/Dense_0/kernel": (3, 8, 8), "h/n/scale": (3, 8), "e/embedding": (32, 8)}),
    ("stack ?", {"experts/kernel": (4, 4, 8, 16)}),
]
HAIKU_AND_DICTS = [
    ("window window in out", {"conv2_d/w": (3, 3, 4, 8), "conv2_d/b": (8, 1, 1)}),
    ("window window in out", {"stem/w": (3, 3, 4, 8), "stem/b": (1, 1, 1, 8)}),
    ("window window in out", {"conv/w": (3, 3, 4, 3), "conv/b": (3, 1, 1)}),
    ("window window in out", {"conv/w": (1, 1, 4, 8), "batch_norm/scale": (1, 1, 1, 8)}),
    ("stack window window in out", {"conv2_d/w": (5, 3, 3, 4, 8), "conv2_d/b": (5, 8)}),
    ("other", {"batch_norm/~/mean_ema/hidden": (1, 8)}),
    ("other", {"layers/b1": (3, 8)}),
    ("unknown", {"hidden": (8, 8)}),
    ("unknown", {"lora/b": (2, 8), "lora/a": (8, 2)}),
    ("unknown", {"ssm/B": (8, 2)}),
    ("?", {"0/w": (16, 8), "0/b": (16,)}),
    ("?", {"up/w": (3, 3, 4, 8), "up/b": (4,)}),
    ("stack ?", {"layer_stack/query/w": (3, 8, 8), "layer_stack/query/b": (3, 8)}),
    ("stack ?", {"attn/kv_einsum/w": (2, 4, 8, 2)}),
]


@pytest.mark.parametrize(("expected", "shapes"), PYTORCH + FLAX + HAIKU_AND_DICTS, ids=str)
def test_verdict(expected, shapes):
    assert verdict(shapes) == expected
