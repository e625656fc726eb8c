"""Writing an encoder's ONNX file, and checking it against JAX before it is kept."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable, some
from jaxsparse.core.paths import PyTree
from jaxsparse.models.checks import damaged_weights
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.extra import require
from jaxsparse.models.model import Model, resized_with_params
from jaxsparse.storage import companion_files
from jaxsparse.storage.errors import PathLike
from jaxsparse.storage.outputs import Outputs

# Protobuf's limit is 2 GiB, and the operators need some room too.
_MOST_WEIGHT_BYTES = 2**31 - 2**25
# A share of the largest output, or of 1.
_TOLERANCE = 1e-3
# The file gets the first of these examples, then the first two, and so on, each time padded anew.
_TRIAL_LENGTHS = (1, 7, 24, 100)


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        files: The ONNX file, and the file of its weights if they take 2 GB or more.
        output_name: "logits" or "sentence_embedding".
        difference: The largest difference between its outputs in ONNX Runtime and JAX's.
    """

    files: tuple[Path, ...]
    output_name: str
    difference: float


def export(
    model: Model, params: PyTree, path: PathLike, *, keep_padding: bool = False, force: bool = False
) -> Exported:
    """Writes an encoder as an ONNX file, once its outputs in ONNX Runtime are seen to be JAX's.

    The file takes `model.input_names` as int64, with any batch and length, and gives
    `model.outputs` in float32. Weights are stored dense, with any zeros. It needs
    `jaxsparse[onnx]`.

    Args:
        model: An `Encoder`.
        params: Its params, which may have lost heads and MLP units.
        path: The file to write. Weights of 2 GB or more go beside it, to `<path>.data`.
        keep_padding: Whether to compute the padding like any token. That is slower, and is for
            runtimes that need every shape to follow from the inputs' shapes.
        force: Whether to replace a file that exists.

    Returns:
        The `files` that were written, the `output_name`, and the largest `difference` from JAX on
        random tokens, at several batch sizes and lengths.

    Example:
        >>> model, params = js.models.load("sentence-transformers/all-MiniLM-L12-v2")
        >>> exported = js.models.export(model, params, "embedder.onnx")
        >>> exported.output_name, exported.difference < 1e-4
        ('sentence_embedding', True)
    """
    model, params = resized_with_params(require_encoder(model), params)
    ir = require("onnx_ir", "Export", extra="onnx")
    runtime = require("onnxruntime", "Export", extra="onnx")
    from jaxsparse.models.onnx_export import encoder_graph

    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params)
    damaged = damaged_weights(params)
    if damaged:
        raise InputError(f"There is NaN or infinity in {some(damaged)}, so nothing was written.")

    path = Path(path)
    weights_path = path.parent / f"{path.name}.data"
    is_large = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) > _MOST_WEIGHT_BYTES
    files = (path, weights_path) if is_large else (path,)
    outputs = _outputs(files[::-1], model.folder, force)

    with outputs.drafts() as drafts:
        onnx_model = encoder_graph.build(model, params, keep_padding)
        external_data = weights_path.name if is_large else None
        ir.save(onnx_model, drafts[path], format="protobuf", external_data=external_data)
        session = runtime.InferenceSession(drafts[path], providers=["CPUExecutionProvider"])
        difference = _checked_difference(session, model, params)
        output_name = session.get_outputs()[0].name
        del session  # It maps the weights' file, which Windows could then not move.
        if is_large:
            drafts[path].with_name(weights_path.name).replace(drafts[weights_path])
    return Exported(files, output_name, difference)


def require_encoder(model: Model) -> Encoder:
    """Refuses a language model, and says what exports one."""
    if not isinstance(model, Encoder):
        message = (
            f"{model.folder} is a language model, and only encoders can be exported. Use "
            "llama.cpp's convert_hf_to_gguf.py or `optimum-cli export onnx`: both read a folder "
            "that was pruned with --pattern, --layers or --flops with --uniform."
        )
        raise InputError(printable(message))
    return model


def _outputs(files: tuple[Path, ...], folder: Path, force: bool) -> Outputs:
    """They replace none of the model's files, and are open to no more users than its weights."""
    held = [path for path in folder.rglob("*") if path.is_file()]
    weights = [path for path in held if path.suffix in (".safetensors", ".npz", ".msgpack")]
    inputs = [*weights, *companion_files.companions(folder, held), *folder.glob("*.json")]
    mode = 0o777
    for path in weights:
        mode &= companion_files.permitted(path, folder)
    return Outputs(files, inputs, force, permitted=dict.fromkeys(files, mode))


def _checked_difference(session: Any, model: Encoder, params: PyTree) -> float:
    """The largest difference from JAX, if it is no more than rounding makes."""
    lengths = np.minimum(_TRIAL_LENGTHS, model.config.positions)
    batch = _random_batch(model, lengths)
    with jax.default_matmul_precision("highest"):  # Accelerators round more by default.
        outputs = np.asarray(jax.jit(model.outputs)(params, batch))
    if model.task == "tokens":
        outputs = np.where(batch["attention_mask"][:, :, None], outputs, 0)
    if not np.isfinite(outputs).all():
        raise InputError("The model's outputs overflow float32, so nothing was written.")

    largest = 0.0
    for size, length in enumerate(lengths, start=1):
        (found,) = session.run(None, {name: x[:size, :length] for name, x in batch.items()})
        expected = outputs[:size, :length] if model.task == "tokens" else outputs[:size]
        difference = float(np.abs(found - expected).max())
        if not difference <= _TOLERANCE * max(np.abs(expected).max(), 1):
            raise RuntimeError(
                f"On a batch of shape ({size}, {length}), the ONNX file's outputs differ from "
                f"JAX's by {difference:.3g}, so nothing was written"
            )
        largest = max(largest, difference)
    return largest


def _random_batch(model: Encoder, lengths: np.ndarray) -> dict[str, np.ndarray]:
    c = model.config
    rng = np.random.default_rng(0)
    is_token = np.arange(lengths.max()) < lengths[:, None]
    batch = {
        "input_ids": np.where(is_token, rng.integers(c.vocab, size=is_token.shape), c.pad_token),
        "attention_mask": is_token,
        "token_type_ids": rng.integers(c.token_types or 1, size=is_token.shape),
    }
    return {name: batch[name].astype(np.int64) for name in model.input_names}
