"""Runs the frameworks' GPU entries on a mock GPU, whose driver is too old for the CUDA kernels."""

import re
from dataclasses import replace

import pytest
import tensorflow as tf

from blocksparse import _kernels
from blocksparse._backends import glue as _glue
from blocksparse._backends.tensorflow import library
from tests.ops.gpu import machine
from tools.harness.processes import ROOT, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow knows no GPU"),
    pytest.mark.skipif("emulated" in _kernels.__file__, reason="the emulator is another mock GPU"),
]

_WITH_TENSORFLOWS_XLA = {"tensorflow_with_xla", "keras_on_tensorflow"}
# It comes before blocksparse is imported, since that registers the handlers.
_SEND_XLA_TO_THE_GPU_HANDLER = """
import tensorflow
get_api = ctypes.CDLL("libtensorflow_cc.so.2")["_ZN3xla3ffi12GetXlaFfiApiEv"]
get_api.restype = ctypes.c_void_p
ctypes.CDLL(sys.argv[2]).redirect_registrations(ctypes.c_void_p(get_api()))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs scenarios in one process. Returns its warnings, and the lines that it printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOCK_DIRECTORY", str(tmp_path_factory.mktemp("mocks")))
        patch.setenv("JAX_PLATFORMS", "cpu")
        driver, xla = machine.build_driver(), machine.build_xla(library.glue())

        def run(*scenarios, **environment):
            code = (
                "import ctypes, sys; ctypes.CDLL(sys.argv[1])\n"
                f"{_SEND_XLA_TO_THE_GPU_HANDLER if _WITH_TENSORFLOWS_XLA & {*scenarios} else ''}"
                "from tests.ops.gpu import scenarios\n"
                "for name in sys.argv[3:]: getattr(scenarios, name)()"
            )
            done = python(code, driver, xla, *scenarios, **environment)
            return re.findall("WARNING: blocksparse.*", done.stderr), set(done.stdout.splitlines())

        yield run


def cache_with(kernels, directory, framework=library):
    """A cache whose library has the source `kernels` in place of the CUDA kernels."""
    glue = framework.glue()
    built = _glue.build_in(replace(glue, flags=(*glue.flags, str(kernels))), directory)
    built.rename(directory / glue.file_name())
    return {"BLOCKSPARSE_CACHE_DIR": directory}


def test_a_plain_fit_warns_once_with_the_cause_and_the_way_out(run):
    (warning,), _ = run("keras_on_tensorflow", KERAS_BACKEND="tensorflow")
    assert re.search(
        r"on the CPU.* because .*(serves only 11.4. Upgrade|without CUDA. Rei)", warning
    )


def test_a_plain_fit_on_jax(run):
    pytest.importorskip("jax")
    warnings, _ = run("keras_on_jax", KERAS_BACKEND="jax")
    assert len(warnings) == 1


def test_all_frameworks_are_right_and_share_one_warning(run):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    warnings, lines = run("torch_with_every_option", "jax_with_every_option", "tensorflow_with_xla")
    assert len(warnings) == 1 and "captured" not in lines


def test_a_build_without_cuda(run, tmp_path):
    cache = cache_with(ROOT / "src/kernels/cuda/absent.cc", tmp_path)
    for scenario in ("tensorflow_without_xla", "keras_on_tensorflow"):
        (warning,), _ = run(scenario, KERAS_BACKEND="tensorflow", **cache)
        assert "built without CUDA. Reinstall it with nvcc" in warning


def test_a_gpu_that_can_run_the_kernels_lends_them_its_stream_and_memory(run, tmp_path):
    cache = cache_with(machine.MOCKS / "kernels.cc", tmp_path)
    assert run("tensorflow_without_xla", **cache) == ([], {"stream=0,tf32=0"})
    assert run("tensorflow_with_xla", **cache) == ([], {f"stream={machine.XLA_STREAM},tf32=1"})
    run("tensorflow_lowers_into_a_graph", **cache)


def test_jax_joins_cuda_graphs_where_the_kernels_can_run(run, tmp_path):
    framework = pytest.importorskip("blocksparse._backends.jax.library")
    cache = cache_with(machine.MOCKS / "kernels.cc", tmp_path, framework)
    lines = {"captured", f"stream={machine.XLA_STREAM},tf32=1"}
    assert run("jax_with_every_option", **cache) == ([], lines)
    run("jax_chooses_its_targets", **cache)
    run("jax_with_too_little_workspace", **cache)


def test_a_failing_copy_is_an_error(run):
    pytest.importorskip("jax")
    run("a_failing_copy")


def test_the_import_leaves_the_devices_alone(run):
    warnings, _ = run("configuring_devices_after_the_import", KERAS_BACKEND="tensorflow")
    assert not warnings
