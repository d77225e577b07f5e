"""What the dry run cannot show: that wrong results are refused, and how peers are judged."""

import pytest

import blocksparse as bs
from bench.gpu import summary
from bench.gpu.cases import Case, layout_of

torch = pytest.importorskip("torch")
from bench.gpu import contenders, flex, fused, problem, reference, selections  # noqa: E402


def timed(contender, total=None, **more):
    row = {"table": "fused", "case": "enwik8", "contender": contender, "computes": "the case"}
    result = {"status": "ok", "total, ms": total, "total on the host, µs": 1}
    return row | (result if total else {"status": "not reached"}) | more


@pytest.mark.parametrize(
    ("flex_times", "verdict"),
    [([9, 4], "met"), ([9, 3], "missed"), ([9, None], "undecided"), ([None], "unmeasured")],
)
def test_an_aim_is_judged_by_the_best_block_size(flex_times, verdict):
    rows = [timed("ours", 2), *(timed("Flex", x, block=str(x)) for x in flex_times)]
    assert summary.aims(rows)[-1]["verdict"] == verdict
    best = min(filter(None, flex_times), default=None)
    assert summary.comparison(rows, "enwik8").get("× Flex") == (best and best / 2)


@pytest.mark.parametrize("workload", flex._RULES)
def test_the_rules_for_flex_attention_are_the_layouts(workload):
    mask = torch.from_numpy(layout_of(workload).to_mask()[0, ::37].copy())
    i, j = 37 * torch.arange(len(mask))[:, None], torch.arange(mask.shape[1])
    assert torch.equal(flex._RULES[workload](0, 0, i, j), mask)


@pytest.fixture
def results_of(monkeypatch):
    for name, value in {"DEVICE": "cpu", "DRY_RUN": True, "BATCH": 2, "HEADS": 2}.items():
        monkeypatch.setattr(problem, name, value)
    monkeypatch.setattr(contenders, "DEVICE", "cpu")

    def results_of(**options):
        task = problem.Problem(Case("", "causal", **options))
        with contenders.ours(task) as contender:
            return task, fused.whole_step(contender, task.case)

    return results_of


def test_a_paged_cache_holds_the_same_keys(results_of):
    task, results = results_of(decoding=True, paged=True)
    reference.check(task, task.visible(-1), results)


@pytest.mark.parametrize(
    "options",
    [{}, {"dropout": 0.1}, {"padding": True}, *({"segments": True, "packed": x} for x in (0, 1))],
)
def test_wrong_results_are_refused(results_of, options):
    task, right = results_of(**options)
    reference.check(task, task.visible(-1), right)
    unwritten = right[0].clone()
    unwritten[0, 0, 0, 0] = torch.nan
    faults = [[*right[:3], 1.1 * right[3]], [unwritten, *right[1:]]]
    for wrong in [*faults, *([results_of()[1]] if options else [])]:  # the option is ignored
        with pytest.raises(AssertionError):
            reference.check(task, task.visible(-1), wrong)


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
