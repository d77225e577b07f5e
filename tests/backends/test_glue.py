"""The cache of compiled glue, tried with a glue that compiles at once."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from blocksparse._backends import glue as _glue
from tools.harness.processes import python

GLUE = _glue.Glue("framework-1.0", "glue.cc", includes=())


@pytest.fixture(autouse=True)
def native(tmp_path, monkeypatch):
    native = tmp_path / "native"
    native.mkdir()
    (native / "libkernels.a").write_text("!<arch>\n")
    (native / "glue.cc").write_text(
        'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
    )
    monkeypatch.setattr(_glue, "_NATIVE", native)
    monkeypatch.setenv("BLOCKSPARSE_CACHE_DIR", str(tmp_path / "a cache"))
    return native


@pytest.fixture(scope="module")
def library():
    """Imported before `native` is in place, since importing TensorFlow builds the real glue."""
    pytest.importorskip("tensorflow")
    from blocksparse._backends.tensorflow import library

    return library


def answer(path):
    return ctypes.CDLL(str(path)).answer()


def test_a_built_library_needs_no_compiler(monkeypatch):
    path = _glue.library_path(GLUE)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _glue.library_path(GLUE) == path and answer(path) == 42
    with pytest.raises(RuntimeError, match=r"no-such-compiler.*Install g\+\+"):
        _glue.library_path(replace(GLUE, framework="framework-1.1"))


def test_new_sources_and_flags_are_built_anew(native):
    paths = {_glue.library_path(GLUE), _glue.library_path(replace(GLUE, flags=("-DNEW",)))}
    (native / "glue.cc").write_text((native / "glue.cc").read_text().replace("42", "43"))
    assert [answer(path) for path in [*paths, _glue.library_path(GLUE)]] == [42, 42, 43]


def test_a_failed_build_leaves_nothing_and_shows_why(native):
    (native / "glue.cc").write_text("#error the reason")
    (_glue.cache_directory() / ".blocksparse-partial-of-a-killed-process").mkdir(parents=True)
    with pytest.raises(RuntimeError, match="the reason"):
        _glue.library_path(GLUE)
    assert [path.name for path in _glue.cache_directory().iterdir()] == [".lock"]


def test_a_build_deletes_nothing_else(tmp_path):
    kept = [tmp_path / name / "results" for name in ("partial-run", "partial-a1b2c3d4")]
    for path in kept:
        path.mkdir(parents=True)
    _glue.build_in(GLUE, tmp_path)
    assert all(path.exists() for path in kept)


@pytest.mark.parametrize("end", [0, 10, 5000, -1])
def test_a_truncated_library_is_built_again(end, caplog):
    path = _glue.library_path(GLUE)
    whole = path.read_bytes()
    path.write_bytes(whole[:end])
    assert _glue.library_path(GLUE).stat().st_size == len(whole)
    assert answer(path) == 42 and "truncated" in caplog.text


def test_only_a_build_is_announced(caplog):
    _glue.library_path(GLUE)
    _glue.library_path(GLUE)
    assert caplog.messages == ["blocksparse is compiling its library for framework-1.0, once."]


@pytest.mark.parametrize(
    ("variable", "value"), [("BLOCKSPARSE_CACHE_DIR", "~/cache"), ("XDG_CACHE_HOME", "{}/cache")]
)
def test_a_variable_chooses_the_cache(variable, value, tmp_path, monkeypatch):
    monkeypatch.delenv("BLOCKSPARSE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, value.format(tmp_path))
    assert _glue.cache_directory().is_relative_to(tmp_path / "cache")


def test_an_unwritable_cache_warns_and_works(native, monkeypatch, caplog):
    monkeypatch.setenv("BLOCKSPARSE_CACHE_DIR", str(native / "glue.cc" / "below a file"))
    assert answer(_glue.library_path(GLUE)) == 42
    assert "BLOCKSPARSE_CACHE_DIR" in caplog.text


def test_processes_that_start_together_compile_once(native, tmp_path):
    counting = tmp_path / "counting.py"
    counting.write_text(
        "import os, sys, time\n"
        "open(__file__ + '.log', 'a').write('x'); time.sleep(1)\n"
        "os.execvp('c++', ['c++', *sys.argv[1:]])"
    )
    code = (
        "import ctypes, pathlib, sys; from blocksparse._backends import glue as _glue\n"
        "_glue._NATIVE = pathlib.Path(sys.argv[1])\n"
        "print(ctypes.CDLL(_glue.library_path(_glue.Glue('f', 'glue.cc', ())).as_posix()).answer())"
    )
    compiler = f"{sys.executable} {counting}"
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda _: python(code, native, CXX=compiler).stdout, range(3))
    assert list(answers) == ["42\n"] * 3
    assert (tmp_path / "counting.py.log").read_text() == "x"


@pytest.mark.slow
def test_without_a_compiler_only_the_first_op_fails():
    done = python(
        "import blocksparse as bs, tensorflow as tf\n"
        "x = tf.ones([1, 8, 1]); print('imported')\n"
        "bs.BlocksparseTransformer([[1]], 8, 1).nt_op(x, x)",
        status=1,
        CXX="no-such-compiler",
    )
    assert done.stdout == "imported\n"
    assert "RuntimeError: blocksparse compiles a small library" in done.stderr


def test_a_missing_header_is_named_and_the_compiler_is_not_blamed(native):
    (native / "glue.cc").write_text('#include "absl/none.h"')
    with pytest.raises(
        RuntimeError, match=r"1\.0\. The header absl/none\.h was not found"
    ) as caught:
        _glue.library_path(GLUE)
    assert "g++ 10" not in str(caught.value)


def test_two_builds_of_one_version_share_no_library():
    assert replace(GLUE, build="pip").file_name() != replace(GLUE, build="conda").file_name()


def test_tensorflows_glue_finds_the_headers_of_a_conda_environment(
    tmp_path, native, monkeypatch, library
):
    for folder in ("conda-meta", "include"):
        (tmp_path / folder).mkdir()
    (native / "glue.cc").rename(tmp_path / "include" / "shared.h")
    (native / "glue.cc").write_text('#include "shared.h"')
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    assert answer(_glue.library_path(replace(GLUE, includes=library.glue().includes))) == 42
