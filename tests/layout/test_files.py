import errno
import io
import os
import pickle
import stat
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import blocksparse as bs
from tools.cases.inputs import BLOCK_SIZES, random_mask
from tools.harness.processes import ROOT

KEPT = ROOT / "tests/data/layout_v1.npz"


def assert_is_the_kept_layout(layout):
    i, j = np.indices((37, 45))
    np.testing.assert_array_equal(layout.to_mask(), [j <= i, (i - 5 <= j) & (j <= i + 2)])
    note, raw, mean = layout.metadata.values()
    assert (note, raw, mean.tolist(), mean.dtype) == ("größe", b"\0\xff\0", [[1.5, -2]], "float32")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "a layout"


def test_version_1_opens_and_keeps_its_metadata(path):
    layout = bs.Layout.load(KEPT)
    layout.metadata["mean"][:] = 0
    layout.save(path)
    for one in (layout, bs.Layout.load(path), pickle.loads(pickle.dumps(layout))):
        assert_is_the_kept_layout(one)


@pytest.mark.parametrize("size", BLOCK_SIZES)
@pytest.mark.parametrize("density", [0, 0.6])
def test_round_trip(path, size, density):
    layout = bs.Layout.from_mask(random_mask(0, 2, 150, 131, size, density), size)
    arrays = {"a/b": np.array(["x", "yz"]), "": np.zeros((0, 2), ">i2"), "0-d": np.array(True)}
    layout.save(path, {"text": "\udc80\0", **arrays})
    loaded = bs.Layout.load(path)
    assert loaded == layout and loaded.metadata["text"] == "\udc80\0"
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded.metadata[name], array, strict=True)
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize(
    "kind", ["npy", "savez", "savez_compressed", "csr", "csc", "coo", "bsr", "dia"]
)
def test_blocks_from_numpy_and_scipy(path, kind):
    with path.open("wb") as file:
        if kind == "npy":
            np.save(file, np.asfortranarray(np.tri(4)))
        elif kind.startswith("savez"):
            getattr(np, kind)(file, any_name=np.tri(4))
        else:
            scipy.sparse.save_npz(file, scipy.sparse.coo_matrix(np.tri(4)).asformat(kind))
    assert bs.Layout.load(path, block_size=16) == bs.Layout(np.tri(4), 16)
    with pytest.raises(ValueError, match="block size must be given"):
        bs.Layout.load(path)


@pytest.mark.parametrize("value", [3, [1], np.array([None]), np.zeros(1, "bfloat16")])
def test_metadata_that_would_not_come_back_is_refused(path, value):
    with pytest.raises(TypeError, match=r"metadata\['x'\]"):
        bs.Layout([[1]]).save(path, {"x": value})


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "old").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match=r"No space.*old"):
        bs.Layout([[1]]).save(tmp_path / "old")
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        bs.Layout.load(KEPT).save(tmp_path / "pipe")
        (tmp_path / "received").write_bytes(reader.read())
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
    assert_is_the_kept_layout(bs.Layout.load(tmp_path / "received"))


def test_a_device_is_written_to():
    screen, terminal = os.openpty()
    bs.Layout([[1]]).save(os.ttyname(terminal))
    assert os.read(screen, 2) == b"PK"
    os.close(terminal)
    os.close(screen)


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    bs.Layout([[1]]).save("~/a.npz")
    assert bs.Layout.load("~/a.npz") == bs.Layout.load(tmp_path / "a.npz") == bs.Layout([[1]])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.where(np.tri(4), 0, -np.inf), "additive"),
        (np.tri(4).astype(ml_dtypes.bfloat16), "bfloat16.*float32"),
        (np.array([None]), r"a\\x1b\[2J holds pickled"),
    ],
)
def test_a_foreign_array_is_explained(tmp_path, array, message):
    np.savez(tmp_path / "\a.npz", **{"a\x1b[2J": array})
    with pytest.raises(ValueError, match=message) as caught:
        bs.Layout.load(tmp_path / "\a.npz", block_size=8)
    assert str(caught.value).isprintable()


def write_changed(path, **changes):
    with path.open("wb") as file, np.load(KEPT) as arrays:
        np.savez(file, **{k: x for k, x in {**arrays, **changes}.items() if x is not None})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocksparse_layout_version": 4}, "version 4.*upgrade"),
        ({"blocksparse_layout_version": None}, "neither Layout.save nor"),
        ({"masks": None}, "no array named masks"),
        ({"block_size": 12}, "block_size"),
        ({"shape": [2**40, 8, 8]}, "at most"),
        ({"row_starts": np.arange(11)[::-1]}, "row_starts must ascend"),
        ({"metadata_0": np.array([None])}, "pickled"),
    ],
)
def test_the_cause_is_named(path, changes, message):
    write_changed(path, **changes)
    with pytest.raises(ValueError, match=message):
        bs.Layout.load(path)


@pytest.mark.parametrize("name", ["masks", "metadata_2", "key_blocks", None])
@pytest.mark.parametrize("count", [10**9, 2**62])
def test_an_enormous_claim_allocates_nothing(path, name, count):
    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        claim, {"descr": "u1", "fortran_order": False, "shape": (count,)}
    )
    if name:
        write_changed(path, **{name: None})
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(f"{name}.npy", claim.getvalue())
    else:
        path.write_bytes(claim.getvalue())
    tracemalloc.start()
    with pytest.raises(ValueError, match="claims"):
        bs.Layout.load(path, block_size=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@settings(max_examples=1000)
@given(
    st.integers(0, KEPT.stat().st_size), st.sampled_from([0, 1, 4, 10**6]), st.binary(max_size=4)
)
def test_a_damaged_file_is_whole_or_refused(path, start, length, inserted):
    sound = KEPT.read_bytes()
    path.write_bytes(sound[:start] + inserted + sound[start + length :])
    try:
        layout = bs.Layout.load(path)
    except ValueError as error:
        assert path.name in str(error)
    else:
        assert_is_the_kept_layout(layout)


@given(
    st.sampled_from(["row_starts", "key_blocks", "mask_ids", "shape"]),
    st.integers(0, 99),
    st.integers(-1, 99),
)
def test_a_wrong_entry_gives_a_sound_layout_or_is_refused(path, name, at, value):
    with np.load(KEPT) as arrays:
        array = arrays[name].astype(np.int64)
    array[at % len(array)] = value
    write_changed(path, **{name: array})
    try:
        layout = bs.Layout.load(path)
    except ValueError:
        return
    assert layout.to_mask().sum() == layout.num_visible
