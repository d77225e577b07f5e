import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import blocksparse as bs
from blocksparse._cli import bench_report, kernel_times, main, show
from blocksparse._measure import comparison, memory
from blocksparse._measure.kernel_calls import chain_calls
from blocksparse._measure.steps import choice
from blocksparse._measure.steps.interface import Sparse
from blocksparse._measure.steps.numpy import NumPy
from tools.cases.reordering import free_passes
from tools.harness.processes import ROOT, python, run

STRIDED = "causal & (strided(32) | window(32, 0))"


@pytest.fixture(autouse=True)
def reorder_short_layouts_too():
    with free_passes():
        yield


@pytest.fixture(autouse=True)
def run_once_in_place_of_timing(monkeypatch):
    def seconds(runs, *_, **__):
        for one in runs.values():
            one()
        return dict.fromkeys(runs, 1e-3)

    for module in (comparison, kernel_times):
        monkeypatch.setattr(module, "median_seconds", seconds)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words):
        main([str(word) for word in words])
        return capsys.readouterr().out

    return command


def test_show(command, tmp_path):
    out = command("show", "causal", "--length", 128, "--block-size", 32, "--output", "a.svg")
    for fact in ("10 of 16", "62.5%", "80.6% of the computed", "41 kB", "dense 65.5 kB"):
        assert fact in out
    assert "Few" not in out and "<svg" in (tmp_path / "a.svg").read_text()


def test_show_shares_a_sequence_among_devices(command, capsys):
    lines = command("show", "window(64, 0)", "--length", 512, "--devices", 2).splitlines()
    assert [x.split() for x in lines[-3:-1]] == [["0", "46.7%", "0"], ["1", "53.3%", "64"]]
    assert "1.067 times the mean" in lines[-1] and lines[-1].endswith("each device 256.")
    with pytest.raises(SystemExit):
        command("show", "causal", "--devices", 3)
    out, error = capsys.readouterr()
    assert not out and "pad the sequence by 128 tokens" in error


def test_show_names_a_better_block_size(command):
    scattered = np.random.default_rng(0).random((256, 256)) < 0.08
    bs.Layout.from_mask(scattered.repeat(16, 0).repeat(16, 1)).save("file")
    assert "Block size 16 would take about 80% of the time" in command("show", "file")
    rare = np.random.default_rng(0).random((256, 256)) < 0.03
    bs.Layout.from_mask(rare.repeat(16, 0).repeat(16, 1)).save("rare")
    assert "Block size 16 would" in command("show", "rare")
    assert "no other block size" in command("show", "block_diagonal(8)")
    assert "no other block size" in command("show", "strided(4)")


def test_show_reorders(command, tmp_path):
    words = "show", "causal & strided(32)", "--block-size", 16
    assert "With --reorder, the fused op would compute 9.1% as many" in command(*words)
    out = command(*words, "--reorder", "--output", "a.pdf")
    assert "9.09% of the plain order's scores, in 1 pass" in out
    assert "24,576 scores" in out and "68.8% of the computed" in out and "--reorder" not in out
    assert b"/FontFile2" in (tmp_path / "a.pdf").read_bytes()
    assert "--reorder" not in command("show", "sinks(1)")
    assert "No other order" in command("show", "sinks(1)", "--reorder")


def test_show_builds_a_huge_layout_once(command, monkeypatch):
    monkeypatch.setattr(show, "_QUICK", 100)
    monkeypatch.setattr("blocksparse.patterns._pattern.plan", None)
    assert "try --reorder" in command("show", "strided(32)")


def test_a_file_keeps_its_order(command, capsys):
    for name in ("plain", "reordered"):
        bs.patterns.parse(STRIDED).layout(1024, None, 16, reorder=name != "plain").save(name)
    assert "2 passes" in command("show", "reordered") == command("show", "reordered", "--reorder")
    with pytest.raises(SystemExit, match="2"):
        command("show", "plain", "--reorder")
    assert "for patterns" in capsys.readouterr().err


def test_show_info_and_bench_without_dense_import_no_framework():
    out = python(
        "import sys; from blocksparse._cli import main; main(['show', 'full']); main(['info'])\n"
        "main(['bench', 'full', '--length', '8', '--no-dense'])\n"
        "assert not {'tensorflow', 'matplotlib', 'torch', 'jax'} & set(sys.modules)",
        BLOCKSPARSE_ISA="generic",
    ).stdout
    assert "instruction set  generic" in out and "CUDA" in out


def test_bench(command):
    words = [
        "bench",
        "per_head(causal, full)",
        "--length",
        100,
        "--dtype",
        "bfloat16",
        "--kv-heads",
        1,
    ]
    result = json.loads(command(*words, "--json"))
    assert (result["heads"], result["q_len"]) == (2, 100)
    assert all(kernel["ms"] > 0 and kernel["rate"] > 0 for kernel in result["kernels"].values())
    assert result["dense"]["causal"] is False and result["sparse"][0]["training_speedup"] == 1
    assert result["dense"]["peak_bytes"] >= 100 * 64 * 6 * 2
    out = command(*words)
    assert "softmax_grad" in out and "dense, no mask" in out and "1.00x" in out
    assert out.startswith("Sparse and dense are about even")


def test_bench_at_all_block_sizes(command):
    words = "--length", 1024, "--heads", 1, "--head-size", 8, "--block-size", "all", "--reorder"
    result = json.loads(command("bench", STRIDED, *words, "--no-dense", "--json"))
    rows = [(row["block_size"], row["reordered"]) for row in result["sparse"]]
    assert rows == [(size, reordered) for size in (64, 32, 16, 8) for reordered in (False, True)]
    assert (result["dense"], result["notes"], result["framework"]) == (None, [], "NumPy")
    plain = bs.patterns.parse(STRIDED).layout(1024, block_size=result["block_size"])
    assert result["density"] == plain.density


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize(
    "more", [["--decode"], ["--top-blocks", 3], ["--decode", "--top-blocks", 3]]
)
def test_bench_in_a_chosen_framework_with_decoding_or_a_selection(command, name, more):
    pytest.importorskip(name)
    words = "bench", "causal", "--length", 64, "--block-size", 8, "--heads", 1, *more
    result = json.loads(command(*words, "--framework", name, "--json"))
    assert name in result["framework"].lower() and result["kernels"] == {}
    decodes = "--decode" in more
    assert (result["q_len"], result["dense"]["causal"]) == ((1, False) if decodes else (64, True))
    assert result["sparse"][0]["training_speedup"] == (None if decodes else 1)


def test_decoding_has_no_training_step(command):
    out = command("bench", "causal", "--length", 64, "--decode")
    assert "1.00x in a forward call" in out and "training" not in out


@pytest.mark.parametrize("count", [None, 8])
def test_decoding_times_the_last_query(count):
    arrays = comparison.random_arrays(comparison.Problem(1, 2, 1, 8, "float32"), 1, 64)
    layout = bs.patterns.parse("causal" if count else "window(9, 0)").layout(64, block_size=8)
    want, _ = dense_step(arrays, layout.to_mask()[:, -1:])
    np.testing.assert_allclose(Sparse(layout, count, True).attend(*arrays[:3]), want, atol=2e-5)


def test_info_says_when_there_is_no_compiler(command, monkeypatch):
    assert "none (tried" not in command("info")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "none (tried no-such-compiler)" in command("info")


def broken_import(_):
    raise ImportError("no libfoo\nand more")


@pytest.mark.parametrize(
    ("owner", "name", "value", "note"),
    [
        (choice, "find_spec", lambda _: None, "none is installed"),
        (choice, "find_spec", broken_import, "the framework failed: no libfoo."),
        (memory, "available_bytes", lambda: 1000, "GB of memory"),
        (comparison, "_PATIENCE", 0, "would take up to"),
    ],
)
def test_bench_says_why_it_left_dense_out(command, monkeypatch, owner, name, value, note):
    monkeypatch.setattr(owner, name, value)
    verdict, *lines = command("bench", "causal", "--length", 600, "--heads", 1).splitlines()
    assert any(x.startswith("Dense attention was not timed") and note in x for x in lines)
    assert verdict.startswith("Sparse takes")


@pytest.mark.parametrize(
    ("dense", "verdict"),
    [
        (
            (2, 9),
            "Sparse beats dense: 3.00x in a training step (block 16), 2.00x in a forward call",
        ),
        ((0.5, 1), "Dense beats sparse: 0.33x"),
        ((0.5, 9), "It depends"),
        ((1.05, 2.9), "Sparse and dense are about even"),
    ],
)
def test_the_verdict(dense, verdict):
    layouts = [Sparse(bs.Layout([[1]], size)) for size in (32, 16)]
    sparse = [comparison.Cost(1, 4, None), comparison.Cost(2, 3, None)]
    peer = comparison.Dense(("a", "a"), False, comparison.Cost(*dense, None))
    said = bench_report.summary(layouts, comparison.Comparison(sparse, peer, None))["verdict"]
    assert said.startswith(verdict) and said.endswith("forward call (block 32).")


@pytest.mark.parametrize("text", ["causal", "window(9, 0)", "window(9, 1)", "sinks(1)", "full"])
@pytest.mark.parametrize("lengths", [(17, 17), (20, 9), (9, 20), (1, 1)])
def test_dense_is_causal_where_the_pattern_is(text, lengths):
    layout = bs.patterns.parse(text).layout(*lengths, 8)
    assert comparison.within_causal(layout._structure) == (not np.triu(layout.to_mask(), 1).any())


def dense_step(arrays, mask):
    """The output and the gradient of q, in float64, for keys of one head."""
    q, k, v, d_out = (x.astype(np.float64).swapaxes(1, 2) for x in arrays)
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.swapaxes(2, 3)) * mask
    weights /= weights.sum(3, keepdims=True)
    out = weights @ v
    d_scores = weights * (d_out @ v.swapaxes(2, 3) - (d_out * out).sum(3, keepdims=True))
    return out.swapaxes(1, 2), (scale * d_scores @ k).swapaxes(1, 2)


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "tensorflow"])
def test_the_steps_that_bench_times_are_attention(name, monkeypatch):
    pytest.importorskip(name)
    monkeypatch.setattr(choice, "find_spec", lambda wanted: wanted == name)
    framework = choice.installed_framework(on_gpu=False) or NumPy()
    layout = bs.patterns.parse(STRIDED).layout(1024, block_size=16, reorder=True)
    assert name in framework.name.lower() and len(layout._passes) == 2
    arrays = comparison.random_arrays(comparison.Problem(1, 2, 1, 8, "float32"), 1024, 1024)
    short = [x[:, :9] for x in arrays]
    cases = [
        (framework.sparse(Sparse(layout), framework.tensors(arrays)), arrays, layout.to_mask())
    ]
    cases += [(make(), short, np.tri(9)) for make in framework.dense_forms(short, True).values()]
    for steps, inputs, mask in cases:
        out, d_q = dense_step(inputs, mask)
        for got, want in zip(
            [steps.forward(), *steps.training()[:2]], [out, out, d_q], strict=True
        ):
            got = np.asarray(got)
            np.testing.assert_allclose(
                got if got.shape == want.shape else got.swapaxes(1, 2), want, atol=2e-5
            )


@pytest.mark.parametrize(("framework", "device"), [("tensorflow", "CPU"), ("torch", "cpu")])
def test_the_ways_by_which_bench_reaches_a_gpu(framework, device):
    pytest.importorskip(framework)
    prepare, wait = getattr(kernel_times, f"_through_{framework}")(device)
    call = chain_calls(bs.Layout([[1]], 8), 1, 1, 8, "float32")["nn"]
    got = prepare(call)()[0].numpy().reshape(8, 8)
    wait()
    np.testing.assert_allclose(got, call.inputs["a"][0, 0, 0] @ call.inputs["b"][0], atol=1e-2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required"),
        (["shw"], "invalid choice"),
        (["show", "windo(1, 2)"], "window"),
        (["show", "window(4,096)"], "4096"),
        (["show", "not causal"], "write ~"),
        (["info", "\x1b[2J"], r"\x1b[2J"),
        (["show", "full", "--output", "\x1b[2J"], r"\x1b[2J"),
        (["show", "missing.npz"], "No such file"),
        (["show", __file__], "not an .npz"),
        (["show", "full", "--length", "0"], "--length"),
        (["show", "full", "--length", "16777216"], "live blocks"),
        (["show", "full", "--output", "a.gif"], ".png, .svg or .pdf"),
        (["show", "full", "--output", "no/folder.png"], "No such file"),
        (["show", "full", "--block-size", "all"], "invalid choice"),
        (["bench", "full", "--block-size", "every"], "invalid choice"),
        (["bench", "some.npz", "--block-size", "all"], "for patterns"),
        (["bench", "window(4, 4)", "--top-blocks", "3"], "causal or full"),
        (["bench", "full", "--decode", "--reorder"], "--reorder"),
        (["bench", "full", "--kv-heads", "3"], "divide"),
        (["bench", "per_head(full, full)", "--heads", "3"], "--heads"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(command, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        command(*words)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_failed_picture_leaves_the_old_one(command, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    (tmp_path / "a.svg").write_text("old")
    monkeypatch.setattr("matplotlib.backends.backend_svg.RendererSVG.finalize", fail)
    with pytest.raises(SystemExit, match="2"):
        command("show", "full", "--length", 64, "--output", "a.svg")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_tilde_is_the_home_directory_or_a_negation(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    bs.Layout([[1, 0]]).save(tmp_path / "file")
    assert "1 of 2" in command("show", "~/file", "--output=~/a.PNG")
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert "136 of 256" in command("show", "~causal")


def test_an_element_mask_in_a_file_is_named(command, capsys):
    np.save("mask.npy", np.tri(100))
    with pytest.raises(SystemExit, match="2"):
        command("show", "mask.npy", "--block-size", 8, "--length", 100)
    assert "from_mask" in capsys.readouterr().err


def test_info_escapes_the_caches_name(command, monkeypatch):
    monkeypatch.setenv("BLOCKSPARSE_CACHE_DIR", "/\x1b[2J")
    assert r"/\x1b[2J" in command("info")


def start(*words, **streams):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen(
        [sys.executable, "-m", "blocksparse", *words], cwd=ROOT, env=environment, **streams
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "stream", "status"),
    [("info", "stdout", 0), ("--help", "stdout", 0), ("shw", "stderr", 2)],
)
def test_a_closed_pipe_is_no_failure(word, stream, status):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(word, **{stream: writer})
    os.close(writer)
    assert not process.communicate()[1] and process.returncode == status


def test_a_warning_and_ctrl_c_are_one_line_each():
    process = start(
        *("show", "window(16,384) | strided(3)", "--length", "200000"),
        # A shell's background job would pass on a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stderr.readline().startswith(b"blocksparse: warning: a comma")
    process.send_signal(signal.SIGINT)
    rest = process.communicate()[1]
    assert rest.endswith(b"blocksparse: interrupted\n") and rest.count(b"\n") == 1
    assert process.returncode == 130


@pytest.mark.slow
def test_a_library_built_ahead_serves_where_there_is_no_compiler(tmp_path):
    out = run(sys.executable, "-m", "blocksparse", "build", "--output", tmp_path / "built").stdout
    assert [f"{path}\n" for path in tmp_path.glob("built/*tensorflow*.so")] == [out]
    python(
        "import blocksparse as bs, tensorflow as tf; x = tf.ones([1, 8, 3])\n"
        "assert (bs.BlocksparseTransformer([[1]], 8, 1).nt_op(x, x).numpy() == 3).all()",
        BLOCKSPARSE_CACHE_DIR=(tmp_path / "built").rename(tmp_path / "moved"),
        CXX="no-such-compiler",
    )
