"""Jitted steps that XLA replays as CUDA graphs. On the CPU they simply run again."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns
from tests.fused import learned, selected
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.cases.oracle import assert_close

jax = pytest.importorskip("jax")

ON_GPU = jax.default_backend() == "gpu"
IN_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
LAYOUT = patterns.window(40, 0).layout(learned.LENGTH, block_size=16)
LENGTH, HEADS = learned.LENGTH, learned.REORDERED.shape[0]


def _plain(step):
    return {}, LAYOUT.to_mask()


def _reordered(step):
    return {}, learned.REORDERED.to_mask()


def _packed(step):
    cut, rows = 5 + 7 * step, np.arange(LENGTH)
    is_later = rows >= cut
    visible = LAYOUT.to_mask() & (is_later[:, None] == is_later)
    return {"cu_seqlens": np.int32([0, cut, LENGTH])}, visible


def _selected(step):
    ids, rows = selected.any_ids(1, LENGTH // 8, 1, 4, seed=step), np.arange(LENGTH)
    return {"ids": ids}, selected.visible(ids, rows, rows, True, False, HEADS)


@pytest.mark.parametrize("case", [_plain, _reordered, _packed, _selected])
def test_a_replayed_step_follows_its_inputs_and_leaves_other_memory_alone(case):
    """Each case needs workspace of another kind."""

    def step(arrays, options):
        layout = learned.REORDERED if case is _reordered else LAYOUT
        if "ids" in options:
            layout, options = bs.Selection(options["ids"], 8, causal=True), {}
        out, pull = jax.vjp(lambda *x: bs.attention(*x, layout, scale=0.3, **options), *arrays[:3])
        return out, *pull(arrays[3])

    shapes = [(1, LENGTH, HEADS, 16)] * 4
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(step).lower(normal(0, *shapes), case(0)[0])
    assert ("@blocksparse(" in lowered.as_text()) != ON_GPU
    assert ("@blocksparse_in_graph(" in lowered.as_text()) == ON_GPU
    compiled, bystanders, kept = lowered.compile(IN_GRAPHS), [], []
    for count in range(12):
        arrays, (options, visible) = normal(count, *shapes), case(count)
        results = compiled(jax.device_put(arrays), options)
        assert_close(results, oracle.attention(*arrays, visible, 0.3)[:4])
        if count % 4 < 2:  # the next step gets other addresses, and at other times the same
            kept.append(results)
            bystanders += [jax.device_put(np.full(2**n, 7, "uint8")) for n in range(8, 20)]
        del results
    assert all((np.asarray(x) == 7).all() for x in bystanders)


def test_a_step_with_nothing_to_compute():
    """XLA refuses a captured call that launches nothing."""
    x = np.ones((0, LENGTH, 2, 16), "float32")
    attend = jax.jit(lambda x: bs.attention(x, x, x, LAYOUT)).lower(x).compile(IN_GRAPHS)
    assert [attend(x).shape for _ in range(3)] == [x.shape] * 3
