"""Small checkpoints, written and read with the safetensors package."""

import json

import numpy as np
import safetensors.numpy

LLAMA = {
    "model.embed_tokens.weight": (20, 8),
    "model.layers.0.input_layernorm.weight": (8,),
    "model.layers.0.self_attn.q_proj.weight": (8, 8),
    "model.layers.0.mlp.up_proj.weight": (12, 8),
    "model.layers.10.mlp.up_proj.weight": (12, 8),
    "lm_head.weight": (20, 8),
}
LLAMA_WEIGHTS = [name for name in LLAMA if "proj" in name]
GPT2 = {
    "wte.weight": (20, 8),
    "h.0.attn.bias": (1, 1, 8, 8),
    "h.0.attn.c_attn.weight": (8, 24),
    "h.0.attn.c_attn.bias": (24,),
    "h.0.attn.c_proj.weight": (8, 8),
}


def tensors_of(shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def write_folder(folder, tensors, config=None, shards=1):
    folder.mkdir()
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        own = {name: tensors[name] for name in tensors if weight_map[name] == file}
        safetensors.numpy.save_file(own, folder / file, metadata={"format": "pt"})
    if shards > 1:
        index = {"metadata": {"total_size": 1}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_tensors(path):
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return dict(archive)
    files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path]
    return {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}


def snapshot(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def keep_largest(weight, n, m, axis):
    """N:M by a stable sort. With one group, it is unstructured pruning."""
    rows = np.moveaxis(weight, axis, -1)
    keep = np.zeros(rows.shape, bool)
    for start in range(0, rows.shape[-1], m):
        order = np.argsort(-np.abs(rows[..., start : start + m].astype("f8")), kind="stable")
        np.put_along_axis(keep, start + order[..., :n], True, -1)
    return np.where(np.moveaxis(keep, -1, axis), weight, np.zeros((), weight.dtype))


def at_2_4(tensors, names, axis=1):
    return tensors | {name: keep_largest(tensors[name], 2, 4, axis) for name in names}
