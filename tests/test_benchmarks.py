"""The manual shows the recorded results, and the benchmarks refuse an unfair peer."""

import dataclasses
import json

import pytest

from benchmarks import harness, llama_cpp, report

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


def test_the_results_page_shows_the_recorded_results():
    page = report.PAGE.read_text("utf-8")
    assert report.with_tables(page) == page, "run `python -m benchmarks.report`"


def test_a_new_result_replaces_its_marked_table_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    rows = [harness.Row("a case", 4, "Masks", 10), harness.Row("a case", 4, "Dense", 1200)]
    result = {"rows": [dataclasses.asdict(row) for row in rows]}
    (tmp_path / "sparse_step.json").write_text(json.dumps(result))
    before = "Before.\n\n<!-- table: sparse_step -->\n"
    after = "\n| By hand |\n|---|\n| 1 |\n"
    table = (
        "| Batch, sparsity | Sparse form | Masks | Dense |\n"
        "|---|--:|--:|--:|\n"
        "| a case | 4.00 ms | 10.0 ms (2.5×) | 1,200 ms (300.0×) |\n"
    )
    assert report.with_tables(f"{before}| Old |\n|---|\n{after}") == before + table + after
