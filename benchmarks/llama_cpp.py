"""llama.cpp as a peer: a check of its build, its GGUF files, and its speed.

It needs Linux, the package `gguf`, and on PATH a `llama-bench` that was built for this CPU.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsparse as js

VECTOR_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
"""llama.cpp's name for each flag of /proc/cpuinfo that its quantized matmuls gain from."""

HOW_TO_BUILD = (
    "Build llama.cpp from source with `cmake -B build -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=ON && "
    "cmake --build build --target llama-bench`, and put build/bin first on PATH."
)

PRINT_SYSTEM_INFO = """
import ctypes, os, sys
library = ctypes.CDLL(sys.argv[1])
library.ggml_backend_load_all_from_path(os.fsencode(sys.argv[2]))
library.llama_print_system_info.restype = ctypes.c_char_p
print(library.llama_print_system_info().decode())
"""


class UnfitBuildError(RuntimeError):
    """There is no llama.cpp whose speed would be a fair baseline."""


def find_bench() -> Path:
    """The `llama-bench` on PATH, once it is known to use this CPU's vector instructions."""
    found = shutil.which("llama-bench")
    if found is None:
        raise UnfitBuildError(f"llama-bench is not on PATH. {HOW_TO_BUILD}")
    bench = Path(found).resolve()
    check_features(system_info(bench), Path("/proc/cpuinfo").read_text())
    return bench


def system_info(bench: Path) -> str:
    """The features of the library that `bench` loads. The program itself never prints them."""
    linked = subprocess.run(["ldd", bench], capture_output=True, text=True, check=False).stdout
    library = re.search(r"libllama\.so\S* => (/.*) \(0x", linked)
    if library is None:
        raise UnfitBuildError(
            f"{bench} loads no libllama.so, so its vector instructions cannot be checked. "
            f"{HOW_TO_BUILD}"
        )
    # Another process keeps the library's OpenMP and C++ runtimes apart from JAX's.
    command = [sys.executable, "-c", PRINT_SYSTEM_INFO, library[1], bench.parent]
    return subprocess.check_output(command, text=True)


def check_features(system_info: str, cpuinfo: str) -> None:
    """Refuses a build that lacks vector instructions which the CPU has."""
    flags = set(cpuinfo.split())
    available = [name for flag, name in VECTOR_FEATURES.items() if flag in flags]
    if not available:
        raise UnfitBuildError(
            f"This CPU has none of {', '.join(VECTOR_FEATURES)}, so llama.cpp's build cannot be "
            "checked. Add the CPU's vector instructions to VECTOR_FEATURES."
        )
    built = re.findall(r"(\w+) = 1\b", system_info)
    missing = [name for name in available if name not in built]
    if missing:
        raise UnfitBuildError(
            f"This llama.cpp was built without {', '.join(missing)}, which the CPU has, so it "
            f"would be too slow to be a fair baseline. {HOW_TO_BUILD}"
        )


def quantize(path: str, weight: np.ndarray, kind: str) -> tuple[np.ndarray, Any]:
    """A weight's GGUF data and type, as `llama-quantize` gives them for SmolLM2-135M."""
    import gguf

    if weight.ndim == 1:
        kind = "F32"
    elif path.endswith("embedding"):
        # The output layer is tied to it, and llama-quantize keeps that layer in more bits.
        kind = "Q8_0"
    else:
        weight = weight.T
    dtype = gguf.GGMLQuantizationType[kind]
    return gguf.quants.quantize(np.ascontiguousarray(weight), dtype), dtype


def rounded(params: Any, kind: str) -> Any:
    """The params in float32, with the values that a GGUF file of this kind holds."""
    import gguf

    def round_trip(keys: Any, weight: np.ndarray) -> np.ndarray:
        name = keys[-1].key
        values = gguf.quants.dequantize(*quantize(name, weight, kind))
        return values.T if name == "kernel" else values

    return jax.tree.map_with_path(round_trip, jax.device_get(params))


def write_gguf(file: Path, config: Any, params: Any, kind: str) -> int:
    """Writes a Llama for timing, and returns its weights' bytes.

    The file cannot generate text: it has no tokenizer, and its rotary features are in our order.
    """
    import gguf

    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.positions)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.depth)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.epsilon)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.depth)
    nbytes = 0
    for path, weight in js.state_dict(jax.device_get(params)).items():
        layer = ".".join(["model", *path.split("/")[:-1]])
        data, dtype = quantize(path, weight, kind)
        writer.add_tensor(f"{names.get_name(layer)}.weight", data, raw_dtype=dtype)
        nbytes += data.nbytes

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return nbytes


def decoding_time(bench: Path, file: Path, tokens: int) -> float:
    """The milliseconds that llama.cpp takes to decode `tokens` on the CPU, after a warm-up."""
    options = f"--n-prompt 0 --n-gen {tokens} --n-gpu-layers 0 --repetitions 1 --output json"
    output = subprocess.check_output([bench, "--model", file, *options.split()])
    return json.loads(output)[0]["avg_ns"] / 1e6
