"""A damaged file gives the saved values or an error that names it, and never anything else."""

import contextlib
import io
import pickle
import sqlite3
import tracemalloc
import zipfile

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from tests.storage.helpers import (
    KINDS,
    assert_same,
    edit_manifest,
    flip_byte_of,
    join_safetensors,
    random_mask,
    split_safetensors,
)

MASKS = {"a/kernel": random_mask((6, 11), 1), "b/kernel": np.zeros((4, 4), bool)}
PARAMS = {
    "a": {
        "kernel": MASKS["a/kernel"] * np.arange(11, dtype=np.float32),
        "bias": np.float16([1, 2]),
    },
    "b": {"kernel": np.zeros((4, 4), np.float32)},
}
SAVED = {f"masks.{kind}": MASKS for kind in KINDS} | {"other.npz": MASKS}
SAVED["model.safetensors"] = MASKS | {f"+{k}": v for k, v in js.state_dict(PARAMS).items()}


def read(path):
    if path.stem != "model":
        return js.load_masks(path)
    params, masks = js.load(path)
    return masks | {f"+{name}": array for name, array in js.state_dict(params).items()}


@pytest.fixture(scope="module", params=list(SAVED))
def original(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("damage") / request.param
    if path.stem == "model":
        js.save(path, PARAMS, MASKS)
    elif path.stem == "other":
        np.savez_compressed(path, **MASKS)
    else:
        js.save_masks(path, MASKS)
    return path, path.read_bytes()


def assert_right_or_refused(path, data):
    path.unlink()
    path.write_bytes(data)
    message = None
    try:
        assert_same(read(path), SAVED[path.name])
    except js.FileFormatError as error:
        message = str(error)
    assert message is None or message.startswith(str(path))


def used_positions(data):
    """Where damage matters: most of a small database is zeros."""
    return sorted({*range(min(len(data), 2000)), *np.flatnonzero(np.frombuffer(data, "u1"))})


def test_a_flipped_bit_anywhere(original):
    path, data = original
    for position in used_positions(data)[:: 3 if path.suffix == ".sqlite" else 1]:
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        assert_right_or_refused(path, damaged)


@pytest.mark.slow
@hypothesis.settings(max_examples=60)
@hypothesis.given(data=st.data())
def test_bytes_replaced_inserted_and_removed(original, data):
    path, content = original
    damaged = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.sampled_from(used_positions(content)))
        new = data.draw(
            st.binary(max_size=12) | st.sampled_from([b"\xff" * 8, b"9" * 12, b"\0" * 8])
        )
        damaged[start : start + data.draw(st.just(len(new)) | st.integers(0, 40))] = new
    assert_right_or_refused(path, damaged)


@hypothesis.given(share=st.floats(0, 1, exclude_max=True))
def test_any_truncation_is_refused(original, share):
    path, data = original
    kept = data[: int(share * len(data))]
    path.write_bytes(kept)
    with pytest.raises(js.FileFormatError, match="truncated" if len(kept) > 16 else path.name):
        read(path)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "a/bias", "int8"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def replace_somewhere(node, data):
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3)):
        replace_somewhere(node[key], data)
    elif data.draw(st.integers(0, 5)):
        node[key] = data.draw(JSON)
    else:
        del node[key]


@pytest.mark.slow
@hypothesis.settings(max_examples=150)
@hypothesis.given(data=st.data())
def test_nonsense_behind_a_right_checksum_never_crashes(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "nonsense.safetensors"
    js.save(path, PARAMS, MASKS)
    if data.draw(st.booleans()):
        edit_manifest(path, lambda manifest: replace_somewhere(manifest, data))
    else:
        header, payload = split_safetensors(path)
        replace_somewhere(header, data)
        join_safetensors(path, header, payload)
    with contextlib.suppress(js.FileFormatError):
        values = {float(v) for a in js.state_dict(js.load(path)[0]).values() for v in np.ravel(a)}
        assert values <= set(range(11))


def test_a_damaged_value_is_named(file):
    js.save(file, PARAMS, MASKS)
    flip_byte_of(file, PARAMS["a"]["kernel"][MASKS["a/kernel"]].tobytes())
    with pytest.raises(js.FileFormatError, match="checksum fails in the values of 'a/kernel'"):
        js.load(file)


def test_a_newer_version_asks_for_an_upgrade(file):
    js.save(file, PARAMS, MASKS)
    edit_manifest(file, dict.clear, version="2")
    for load in (js.load, js.load_masks):
        with pytest.raises(js.FileFormatError, match=r"model\.safetensors.*version 2.*Upgrade"):
            load(file)


@pytest.mark.parametrize("dtype", ["float8_e9m9", "object", "V99999999"])
def test_an_unknown_dtype(file, dtype):
    js.save(file, PARAMS, MASKS)
    edit_manifest(file, lambda manifest: manifest["tensors"]["a/bias"].update(dtype=dtype))
    with pytest.raises(js.FileFormatError, match=f"'a/bias' has the dtype '{dtype}'"):
        js.load(file)


def test_unknown_fields_are_passed_over(file):
    js.save(file, PARAMS, MASKS)
    edit_manifest(file, lambda manifest: manifest["tensors"]["a/kernel"].update(note="2:4"))
    assert_same(read(file), SAVED[file.name])


def test_bits_whose_metadata_was_stripped_are_not_taken_for_a_mask(file):
    js.save_masks(file, {"w": np.zeros(16, bool)})
    safetensors.numpy.save_file(safetensors.numpy.load(file.read_bytes()), file)
    with pytest.raises(js.FileFormatError, match="format or version is gone"):
        js.load_masks(file)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps({"w": [1, 0]}), "a pickle, which is never opened"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not a"),
        (b"Some words, and more than a few of them.", "not a"),
    ],
)
def test_foreign_files(store, content, cause):
    store.write_bytes(content)
    with pytest.raises(js.FileFormatError, match=f"{store.name}: .*{cause}"):
        js.load_masks(store)


def test_a_store_under_the_wrong_extension(tmp_path):
    js.save_masks(tmp_path / "m.npz", MASKS, kind="sqlite")
    with pytest.raises(js.FileFormatError, match=r"kind 'npz', but this is .* 'sqlite'"):
        js.load_masks(tmp_path / "m.npz")


def test_errors_cross_processes():
    error = pickle.loads(pickle.dumps(js.FileFormatError("a.npz", "it is empty")))
    assert (str(error), error.path.name) == ("a.npz: it is empty", "a.npz")


def test_so_does_a_misfit_whose_names_stay_text(file):
    js.save(file, {"\x1b[2J": np.ones(2, "f4")}, {})
    with pytest.raises(js.StateDictError) as caught:
        js.load(file, like={"other": np.ones(2, "f4")})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.missing, error.unexpected, error.source) == (["other"], ["\x1b[2J"], str(file))
    assert str(error).endswith(r": \x1b[2J")


@contextlib.contextmanager
def refused_without_allocating(cause):
    tracemalloc.start()
    try:
        with pytest.raises(js.FileFormatError, match=cause):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


class TestSizes:
    @pytest.mark.parametrize(("length", "cause"), [(2**31, "over the limit"), (2**26, "truncated")])
    def test_a_header_length(self, file, length, cause):
        file.write_bytes(length.to_bytes(8, "little") + b"{}")
        with refused_without_allocating(cause):
            js.load_masks(file)

    @pytest.mark.parametrize(
        ("shape", "stop", "cause"),
        [
            ([2**30], 2**30, "truncated"),
            ([2**30], 1, "offsets"),
            ([0, 2**50, 2**50], 0, "impossible shape"),
            ([-1, -1], 1, "impossible shape"),
        ],
    )
    def test_a_tensor(self, file, shape, stop, cause):
        join_safetensors(
            file, {"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, stop]}}, b"1"
        )
        with refused_without_allocating(cause):
            js.load_masks(file)

    @pytest.mark.parametrize("name", ["a/kernel", "a/bias"])
    def test_a_shape_in_the_manifest(self, file, name):
        js.save(file, PARAMS, MASKS)
        edit_manifest(file, lambda manifest: manifest["tensors"][name].update(shape=[2**30]))
        with refused_without_allocating(f"'{name}' does not have the"):
            js.load(file)

    def test_an_npy_header(self, tmp_path):
        member = io.BytesIO()
        header = {"descr": "|u1", "fortran_order": False, "shape": (2**30,)}
        np.lib.format.write_array_header_1_0(member, header)
        with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
            archive.writestr("w.npy", member.getvalue())
        with refused_without_allocating("does not hold the 1,073,741,824 bytes"):
            js.load_masks(tmp_path / "m.npz")

    @pytest.mark.parametrize(
        ("script", "cause"),
        [
            ("UPDATE arrays SET size = 1073741824", "more than it holds"),
            ("DELETE FROM chunks", "chunk 0 .* is missing"),
            ("DROP TABLE arrays; CREATE VIEW arrays AS SELECT 'a' key, 1 size", "its tables"),
        ],
    )
    def test_a_database(self, tmp_path, script, cause):
        js.save_masks(tmp_path / "m.sqlite", MASKS)
        with contextlib.closing(sqlite3.connect(tmp_path / "m.sqlite")) as database:
            database.executescript(script)
        with refused_without_allocating(cause):
            js.load_masks(tmp_path / "m.sqlite")

    def test_the_callers_limit(self, tmp_path, file):
        zeros = np.zeros(2**22, bool)
        np.savez_compressed(tmp_path / "m.npz", w=zeros)
        with refused_without_allocating("4,194,304 bytes, over the limit of 1,000.*max_bytes"):
            js.load_masks(tmp_path / "m.npz", max_bytes=1000)
        np.savez_compressed(tmp_path / "m.npz", w=np.zeros(2**18))
        with refused_without_allocating("'w' would take 2,097,152 bytes"):
            js.load_masks(tmp_path / "m.npz", packed=True, max_bytes=2**15)
        js.save(file, {"w": zeros.astype("f2")}, {"w": zeros})
        with refused_without_allocating("12,582,912 bytes, over the limit"):
            js.load(file, max_bytes=10**7)
