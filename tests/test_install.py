"""Installs the package as users do, and runs it outside the checkout."""

import shutil
import sys
import tarfile

import pytest

from tools.cases.pages import examples
from tools.harness.processes import ROOT, run

pytestmark = pytest.mark.slow

INSTALL_INTO = sys.executable, "-m", "pip", "install", "--no-deps", "--target"
USE = """
import blocksparse as bs, numpy as np, pathlib, sys, tensorflow as tf
package = pathlib.Path(bs.__file__).parent
assert package.is_relative_to(sys.argv[1]), package
assert (package / "py.typed").exists() and (package / "_kernels.pyi").exists()
bst = bs.BlocksparseTransformer(np.tri(2), 8, 1)
x = tf.ones([1, 16, 4])
with tf.GradientTape(persistent=True) as tape:
    tape.watch(x)
    out = bst.nn_op(bst.softmax(bst.nt_op(x, x)), x)
np.testing.assert_allclose(out, x, 1e-3)
np.testing.assert_allclose(tape.gradient(out, x)[0, :, 0], [1.5] * 8 + [0.5] * 8, 1e-3)

@tf.function(jit_compile=True)
def compiled(x):
    out = bst.attention(x, x, x)
    return out, tf.gradients(out, x)[0]

np.testing.assert_allclose(compiled(x)[0], x, 1e-3)
np.testing.assert_allclose(compiled(x)[1], tape.gradient(out, x), 1e-3)
"""


def run_the_readme(site, cwd):
    """On the package in `site`, with this environment's frameworks."""
    environment = {"PYTHONPATH": site, "BLOCKSPARSE_CACHE_DIR": cwd / "cache"}
    script = cwd / "readme.py"  # a file, since AutoGraph reads source
    script.write_text("\n".join([USE, *examples(ROOT / "README.md")]))
    run(sys.executable, script, site, cwd=cwd, **environment)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files of the checkout, as the one commit of a new repository."""
    path = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard").stdout.splitlines():
        if (ROOT / name).exists():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    git = ["git", "-C", path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Add all"]):
        run(*git, *command)
    return path


@pytest.fixture(scope="module")
def distributions(repository, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    path = tmp_path_factory.mktemp("dist")
    # nvcc would take minutes. CI's own editable install takes setup.py through a CUDA build.
    run(sys.executable, "-m", "build", "--outdir", path, repository, cwd=path, BLOCKSPARSE_CUDA=0)
    return next(path.glob("*.tar.gz")), next(path.glob("*.whl"))


def test_the_sdist_holds_every_source_and_no_binary(repository, distributions):
    with tarfile.open(distributions[0]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    sources = {str(path.relative_to(repository)) for path in repository.glob("src/**/*.*")}
    assert any(name.endswith(".cu") for name in sources) and sources <= names
    assert not [name for name in names if name.endswith((".so", ".a", ".o"))]


def test_from_a_git_url_with_clang_if_there_is_one(repository, tmp_path, monkeypatch):
    if shutil.which("clang++"):
        monkeypatch.setenv("CXX", "clang++")
    run(*INSTALL_INTO, tmp_path / "site", f"git+file://{repository}", BLOCKSPARSE_CUDA=0)
    run_the_readme(tmp_path / "site", tmp_path)


def test_from_a_wheel(distributions, tmp_path):
    run(*INSTALL_INTO, tmp_path / "site", distributions[1])
    run_the_readme(tmp_path / "site", tmp_path)


@pytest.mark.exhaustive
def test_one_wheel_survives_an_upgrade_of_tensorflow(distributions, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    install = [python, "-m", "pip", "install", "--no-compile", "--upgrade"]
    run(*install, distributions[1], cwd=tmp_path)
    oldest = "2.19" if sys.version_info < (3, 13) else "2.20"
    for tensorflow in (f"tensorflow=={oldest}.*", "tensorflow"):
        run(*install, tensorflow, cwd=tmp_path)
        run(python, "-c", USE, tmp_path, cwd=tmp_path, BLOCKSPARSE_CACHE_DIR=tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/*.so"))) == 2
    shutil.rmtree(tmp_path / "venv")
