"""The benchmarks refuse a peer that would make a comparison unfair."""

import pytest

from benchmarks import llama_cpp

# What `llama_print_system_info` gave on one Zen 3, from two builds.
NATIVE = (
    "CPU : SSE3 = 1 | SSSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | BMI2 = 1 | "
    "LLAMAFILE = 1 | OPENMP = 1 | REPACK = 1 | "
)
CONDA_FORGE = "CPU : SSE3 = 1 | LLAMAFILE = 1 | OPENMP = 1 | REPACK = 1 | "

ZEN_3 = "model name\t: AMD EPYC\nflags\t\t: fpu sse2 ssse3 fma avx f16c avx2 bmi2 vaes\n"


def test_a_llama_cpp_built_for_the_cpu_is_accepted():
    assert llama_cpp.check_features(NATIVE, ZEN_3) is None


@pytest.mark.parametrize(
    ("system_info", "cpuinfo", "message"),
    [
        pytest.param(CONDA_FORGE, ZEN_3, "without AVX, AVX2, FMA, F16C, which", id="no AVX"),
        pytest.param(NATIVE, f"{ZEN_3} avx512f", "without AVX512, which", id="an older CPU's"),
        pytest.param(
            NATIVE.replace("AVX2 = 1", "AVX2 = 0"), ZEN_3, "without AVX2, which", id="listed as 0"
        ),
        pytest.param(NATIVE, "isa\t: rv64imafdcv\n", "cannot be checked", id="an unknown CPU"),
    ],
)
def test_a_llama_cpp_without_the_cpus_vector_instructions_is_refused(system_info, cpuinfo, message):
    with pytest.raises(llama_cpp.UnfitBuildError, match=message):
        llama_cpp.check_features(system_info, cpuinfo)


def test_a_missing_llama_cpp_is_refused_with_how_to_build_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(llama_cpp.UnfitBuildError, match=r"not on PATH.*GGML_NATIVE=ON"):
        llama_cpp.find_bench()
