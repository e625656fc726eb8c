"""Pruned encoders in ONNX Runtime, against the dense one after its own transformer optimizer.

    python -m benchmarks.encoder_speed DENSE HALF QUARTER

The models are a sequence classifier, and the folders that `benchmarks.encoders` made from it at
half and at a quarter of its FLOPs. The baseline needs PyTorch: see `harness.run_torch`.
"""

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic

import jaxsparse as js
from benchmarks import harness
from benchmarks.harness import Row

ROUNDS = 15
BATCHES = {
    "16 × 56": [56] * 16,
    "1 × 56": [56],
    "16 × 56, 45% padding": np.linspace(6, 56, 16, dtype=int).tolist(),
}
"""The length of each example."""

Sessions = Mapping[str, onnxruntime.InferenceSession]


def quantized(path: Path) -> Path:
    int8 = path.with_suffix(".int8.onnx")
    # The quantizer cannot infer the types of the optimizer's fused operators. 1 is float32.
    options = {"DefaultTensorType": 1}
    quantize_dynamic(
        path, int8, per_channel=True, weight_type=QuantType.QInt8, extra_options=options
    )
    return int8


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Otherwise one session's threads would spin on while the next is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The baseline that was written without this fusion must stay without it.
    disabled = ["SkipLayerNormFusion"] if "plain_norms" in path.name else []
    return onnxruntime.InferenceSession(path, options, disabled_optimizers=disabled)


def make_batch(lengths: list[int], vocab: int) -> dict[str, np.ndarray]:
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(0).integers(vocab, size=mask.shape) * mask
    types = np.zeros_like(ids)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": types}


def run(session: onnxruntime.InferenceSession, batch: Mapping[str, np.ndarray]) -> np.ndarray:
    return session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})[0]


def compare(case: str, ours: Sessions, peers: Sessions, batch: dict[str, np.ndarray]) -> list[Row]:
    """Each of ours against the faster baseline."""
    sessions = {**ours, **peers}
    rounds = ROUNDS if len(batch["input_ids"]) > 1 else 5 * ROUNDS
    calls = [functools.partial(run, session, batch) for session in sessions.values()]
    times = dict(zip(sessions, harness.race(*calls, rounds=rounds), strict=True))
    peer = min(peers, key=times.__getitem__)
    return [Row(f"{name}, {case}", times[name], peer, times[peer]) for name in ours]


def measure(dense: str, pruned: dict[str, str], folder: Path) -> list[Row]:
    peers = {
        "dense, optimized": folder / "fused_norms.onnx",
        "dense, optimized, no SkipLayerNorm": folder / "plain_norms.onnx",
    }
    fused = harness.run_torch("encoder_speed_peer.py", dense, *peers.values())
    if fused is None:
        sys.exit("There is no baseline without PyTorch.")
    ours = {}
    for label, name in {"dense": dense, **pruned}.items():
        model, params = js.models.load(name, host=True)
        if label == "dense" and fused != [model.config.depth] * len(peers):
            sys.exit(f"The optimizer fused {fused} attention layers, so the baseline is unfair.")
        ours[label] = js.models.export(model, params, folder / f"{label}.onnx").files[0]

    batches = {name: make_batch(lengths, model.config.vocab) for name, lengths in BATCHES.items()}
    rows = []
    for dtype, convert in (("float32", Path), ("int8", quantized)):
        our_sessions = {name: open_session(convert(path)) for name, path in ours.items()}
        peer_sessions = {name: open_session(convert(path)) for name, path in peers.items()}
        for name, batch in batches.items():
            if dtype == "float32":
                expected = run(our_sessions["dense"], batch)
                for session in peer_sessions.values():
                    np.testing.assert_allclose(run(session, batch), expected, atol=1e-3)
            rows += compare(f"{dtype}, {name}", our_sessions, peer_sessions, batch)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoder_speed", description=__doc__)
    parser.add_argument("dense", help="a folder, or a name on the Hub")
    parser.add_argument("half", help="that model at half its FLOPs")
    parser.add_argument("quarter", help="that model at a quarter of its FLOPs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(args.dense, {"half": args.half, "quarter": args.quarter}, Path(folder))
    harness.record(
        "encoder_speed",
        "Exported encoders in ONNX Runtime",
        f"{args.dense} and pruned copies, from `jaxsparse export`, in ONNX Runtime "
        f"{onnxruntime.__version__}, on batches of examples × tokens. The baseline is the dense "
        "model from `torch.onnx.export` and ONNX Runtime's transformer optimizer, with or without "
        "its SkipLayerNormalization, whichever is faster. int8 is `quantize_dynamic` per channel. "
        f"The models take turns for {ROUNDS} rounds, or {5 * ROUNDS} with one example. "
        "Times are medians.",
        rows,
    )


if __name__ == "__main__":
    main()
