"""What the dry run cannot show: that wrong results are refused, and how peers are judged."""

import threading

import pytest

import blocksparse as bs
from bench.gpu import flex_ahead, summary
from bench.gpu.cases import CASES, Case
from tools.harness import kinds
from tools.harness.isolation import Cell
from tools.harness.processes import python

torch = pytest.importorskip("torch")
from torch.nn.attention.flex_attention import flex_attention  # noqa: E402

from bench.gpu import (  # noqa: E402
    clock,
    contenders,
    flex,
    fused,
    layouts,
    plan,
    problem,
    reference,
    selections,
)


def timed(contender, total=None, **more):
    row = {"table": "fused", "case": "enwik8", "contender": contender, "computes": "the case"}
    result = {"status": "ok", "total, ms": total, "total on the host, µs": 1, "kernels": "wgmma"}
    return row | (result if total else {"status": "not reached"}) | more


@pytest.mark.parametrize(
    ("flex_times", "verdict"),
    [([9, 4], "met"), ([9, 3], "missed"), ([9, None], "undecided"), ([None], "unmeasured")],
)
def test_an_aim_is_judged_by_the_best_block_size(flex_times, verdict):
    rows = [timed("ours", 2), *(timed("Flex", x, block=str(x)) for x in flex_times)]
    assert summary.aims(rows)[-1]["verdict"] == verdict
    best = min(filter(None, flex_times), default=None)
    assert summary.comparison(rows, "enwik8")[0].get("× Flex") == (best and best / 2)


def test_each_kind_is_compared_with_the_fastest_right_peer():
    ours = [timed("ours", 2, status="wrong"), timed("ours", 4, kernels="mma.sync")]
    peers = [timed("cuDNN", 6, computes="dense"), timed("flash", 1, status="wrong")]
    rows = [*ours, *peers, timed("Flex", 8, block="64x64")]
    columns = "kernels", "status", "× fastest", "fastest"
    assert [[row[x] for x in columns] for row in summary.comparison(rows, "enwik8")] == [
        ["wgmma", "wrong", 3, "cuDNN dense *"],
        ["mma.sync", "ok", 1.5, "cuDNN dense *"],
    ]
    assert [row["verdict"] for row in summary.aims(rows)[-2:]] == ["wrong", "met"]


def test_what_fails_the_timing():
    faults = [timed("ours", 2, status="wrong"), timed("ours"), timed("graph", status="crashed")]
    harmless = [timed("ours", 2), timed("ours", case="window"), timed("cuDNN", status="failed")]
    assert summary.faults([*faults, *harmless], ["ours", "graph"]) == faults


def test_the_aims_get_all_their_contenders_first():
    cells = plan.cells([case.name for case in CASES], summary.CONTENDERS, kinds.KINDS)
    first = {(cell.labels["case"], cell.labels["contender"]) for cell in cells[:18]}
    aimed = "causal-8k", "causal-8k-d128", "enwik8"
    assert first == {(case, x) for case in aimed for x in ("ours", "cuDNN", "flash", "Flex")}
    (alone,) = plan.cells(["sinks"], ["ours"], ["mma.sync"])
    assert (alone.labels["case"], alone.labels["wgmma"]) == ("sinks", "barred")


@pytest.mark.parametrize(("launches", "ran"), [(3, ["wgmma", "mma.sync"]), (0, ["mma.sync"])])
def test_rows_name_the_kernels_that_ran_and_none_runs_twice(monkeypatch, launches, ran):
    state, rows = {"count": 7}, []
    monkeypatch.setattr(kinds._kernels, "allow_hopper_kernels", lambda x: state.update(allowed=x))
    monkeypatch.setattr(kinds._kernels, "hopper_launches", lambda: state["count"])

    def measure():
        state["count"] += launches * state["allowed"]
        return {}

    for cell in kinds.on_each_kind(Cell({"case": "causal"}, measure, 1)):
        rows += [] if cell.is_needless(rows) else [{**cell.labels, **cell.measure()}]
    assert [row["kernels"] for row in rows] == ran


def test_compiling_ahead_needs_no_built_package():
    modules = "bench.gpu.flex_ahead, bench.gpu.flex"
    python(f"import sys, {modules}; assert 'blocksparse' not in sys.modules")


def test_tuning_holds_the_lock(monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    lock = threading.Lock()
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda run, **_: run())
    flex_ahead.take_turns_to_tune(lock)
    assert benchmarker.benchmark(lock.locked, device="cuda") and not lock.locked()


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    for module in (problem, contenders, layouts, flex):
        monkeypatch.setattr(module, "DEVICE", "cpu")
    monkeypatch.setattr(problem, "_SCORES_AT_ONCE", 192 * 80)  # several runs of queries


@pytest.mark.parametrize("case", {x.workload: x for x in CASES}.values(), ids=lambda x: x.workload)
def test_the_rules_are_the_layouts(case):
    case = case._replace(tokens=min(case.tokens, 4096), batch=1, kv_heads=1)
    mask = torch.from_numpy(layouts.layout_of(case).to_mask()[0, : case.tokens : 37, : case.tokens])
    i, j = 37 * torch.arange(len(mask))[:, None], torch.arange(case.tokens)
    assert torch.equal(layouts.problem_of(case).rule(0, 0, i, j), mask)


def small(**options):
    return layouts.problem_of(Case("", "causal", 192, batch=2, kv_heads=2, **options))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "options", [{"softcap": 3.0, "group": 2, "segments": True}, {"decoding": True}]
)
def test_flex_attention_takes_its_arguments(monkeypatch, options):
    """A dry run has a stand-in, since FlexAttention has no backward pass on a CPU."""
    monkeypatch.setattr(flex, "DRY_RUN", True)
    monkeypatch.setattr(flex, "_uncompiled", flex_attention)
    task = small(**options)
    out = flex.attention(task, (64, 64))(*flex.tensors(task)[:3])
    reference.check(task, [out.transpose(1, 2)])


def results_of(**options):
    task = small(**options)
    with contenders.ours(task) as contender:
        return task, fused.whole_step(contender, task.case)


def test_a_paged_cache_holds_the_same_keys():
    task, results = results_of(decoding=True, paged=True)
    reference.check(task, results)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dropout": 0.1},
        {"padding": True},
        {"softcap": 3.0},
        *({"segments": True, "packed": x} for x in (0, 1)),
    ],
)
def test_wrong_results_are_refused(options):
    task, right = results_of(**options)
    reference.check(task, right)
    unwritten = right[0].clone()
    unwritten[0, 0, 0, 0] = torch.nan
    faults = [[*right[:3], 1.1 * right[3]], [unwritten, *right[1:]]]
    for wrong in [*faults, *([results_of()[1]] if options else [])]:  # the option is ignored
        with pytest.raises(AssertionError):
            reference.check(task, wrong)


def test_a_wrong_result_keeps_its_time(monkeypatch):
    monkeypatch.setattr(clock, "DRY_RUN", True)
    monkeypatch.setattr(contenders, "attention", lambda *x, **y: 1.1 * bs.attention(*x, **y))
    row = fused.measure(small(group=2).case, contenders.ours)
    assert row["status"] == "wrong" and row["total, ms"] > 0


@pytest.mark.parametrize("case", selections.CASES, ids=lambda case: case.name)
def test_wrong_results_under_a_selection_are_refused(monkeypatch, case):
    monkeypatch.setattr(selections, "DEVICE", "cpu")
    monkeypatch.setattr(selections, "DRY_RUN", True)
    *inputs, d_out = tensors = selections._tensors(case)
    chosen = bs.top_blocks(*inputs[:2], 16, 4, causal=True, per_query=case.per_query)
    out = bs.attention(*inputs, chosen)
    right = [out.detach(), *torch.autograd.grad(out, inputs, d_out)]
    selections.check(chosen, tensors, right)
    for n in range(4):
        with pytest.raises(AssertionError):
            selections.check(chosen, tensors, [*right[:n], 1.1 * right[n], *right[n + 1 :]])
