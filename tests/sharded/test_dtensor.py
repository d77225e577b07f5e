"""`attention`, `top_blocks` and `merge` on `DTensor`, over four local processes."""

import functools
from unittest import mock

import numpy as np
import pytest

import blocksparse as bs

torch = pytest.importorskip("torch")
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402

from blocksparse._backends.torch import operators  # noqa: E402
from blocksparse.torch import scaled_dot_product_attention  # noqa: E402
from tests.fused import placed  # noqa: E402
from tests.sharded.calls import CALLS  # noqa: E402

pytestmark = pytest.mark.slow
BATCH, LENGTH, HEADS, SIZE = range(4)


@functools.cache
def mesh():
    return torch.distributed.init_device_mesh("cpu", (2, 2))


def spread(x, axes=(None, None)):
    placements = [Replicate() if at is None else Shard(at) for at in axes]
    return distribute_tensor(torch.tensor(x), mesh(), placements)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().numpy()


def results(name, axes, option=torch.tensor, is_compiled=False):
    """Also the shape of q in each of this device's calls, and its number of collectives."""
    call, shapes, run = CALLS[name](), set(), operators.call

    def noted(op, inputs, *others):
        shapes.update([tuple(inputs["q"].shape[:3])] if "q" in inputs else [])
        return run(op, inputs, *others)

    def spread_keys(x):  # two key heads do not go into four pieces, and a pool has no batch
        if name == "paged":
            return spread(x, [at if at == HEADS else None for at in axes])
        return spread(x) if axes == (HEADS, HEADS) else spread(x, axes)

    q, k, v, *options = call.floats
    floats = [spread(q, axes), spread_keys(k), spread_keys(v), *map(option, options)]
    floats = [x.requires_grad_(bool(call.upstream)) for x in floats]
    others = placed.mapped(option, call.others)
    if is_compiled:
        outputs = torch.compile(call.attend, fullgraph=True, backend="aot_eager")(floats, others)
        moves = None
    else:
        with mock.patch.object(operators, "call", noted), CommDebugMode() as counter:
            outputs = call.attend(floats, others)
        moves = counter.get_total_counts()
    assert outputs[0].placements == spread(q, [None if x == SIZE else x for x in axes]).placements
    upstream = [spread(x, [None if at == SIZE else at for at in axes]) for x in call.upstream]
    gradients = torch.autograd.grad(outputs, floats, upstream) if upstream else ()
    call.check([whole(x) for x in (*outputs, *gradients)])
    return shapes, moves


def pieces(of_devices):
    return [shape for shapes, _ in of_devices for shape in shapes]


@pytest.mark.parametrize("name", CALLS)
def test_a_batch_and_heads_stay_where_they_are(on_four_workers, name):
    batch, rows, _, _ = CALLS[name]().floats[0].shape
    got = on_four_workers(results, name, (BATCH if batch > 1 else None, HEADS))
    assert got == [({(1, rows, 2)}, 0)] * 4


@pytest.mark.parametrize("name", CALLS)
def test_a_sharded_length_splits_the_queries(on_four_workers, name):
    call = CALLS[name]()
    got = on_four_workers(results, name, (LENGTH, LENGTH), spread)
    counts = [max(rows for _, rows, _ in shapes) for shapes, _ in got]
    rows = call.floats[0].shape[1]
    assert sum(counts) == (rows if call.splits_queries else 4 * rows)


@pytest.mark.parametrize("name", ["every option", "learned", "chosen", "given ids"])
def test_devices_may_share_a_key_head(on_four_workers, name):
    assert {heads for _, _, heads in pieces(on_four_workers(results, name, (HEADS, HEADS)))} == {1}


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("every option", (LENGTH, BATCH)),
        ("masked", (BATCH, BATCH)),  # two devices have no sample
        ("learned", (HEADS, LENGTH)),
        ("learned", (None, SIZE)),
        ("packed", (BATCH, LENGTH)),
        ("chosen for key heads and blocks", (HEADS, HEADS)),
    ],
)
def test_other_placements(on_four_workers, name, axes):
    on_four_workers(results, name, axes)


def test_under_the_compiler(on_four_workers):
    on_four_workers(results, "chosen in a pack", (LENGTH, HEADS), spread, True)


def test_a_layout_under_the_compiler(on_four_workers):
    name = "padded, with a layout for each head"
    on_four_workers(results, name, (LENGTH, HEADS), spread, True)


def errors():
    x, layout = spread(np.zeros((1, 64, 2, 8), "float32"), (LENGTH, LENGTH)), placed.LAYOUT
    longer = bs.patterns.causal().layout(80, block_size=8)
    with pytest.raises(ValueError, match="at most as long as the layout's 40 queries, got 64"):
        bs.attention(x, x, x, layout)
    with pytest.raises(ValueError, match=r"q_offset must be .*16.* got 17"):
        bs.attention(x, x, x, longer, q_offset=spread([17]))
    with pytest.raises(ValueError, match="cu_seqlens must ascend"):
        bounds = distribute_tensor(torch.tensor([0, 30, 20, 64]), mesh(), [Shard(0), Replicate()])
        bs.attention(x, x, x, longer, cu_seqlens=(bounds, [0, 20, 40, 64]), q_offset=0)
    with pytest.raises(ValueError, match="key_mask must be on the mesh of q"):
        line = torch.distributed.init_device_mesh("cpu", (4,))
        bs.attention(x, x, x, key_mask=distribute_tensor(torch.ones(1, 64) > 0, line))
    with pytest.raises(TypeError, match="q must be this device's own rows, got a DTensor"):
        bs.sharded_attention(x, x, x, bs.patterns.causal().layout(256).partition(4))


def test_errors_come_on_every_device(on_four_workers):
    on_four_workers(errors)


def errors_when_compiled():
    q, k = (spread(np.zeros((1, n, 2, 8), "float32"), (LENGTH, None)) for n in (32, 64))
    square = bs.patterns.causal().layout(64, block_size=8)
    for is_dynamic, message, attend in [
        (False, "k_offset needs q_offset", lambda q, k: bs.attention(q, k, k, k_offset=8)),
        (False, "at most as long", lambda q, k: bs.attention(k, q, q, placed.LAYOUT, q_offset=0)),
        (True, "q_offset is required", lambda q, k: bs.attention(q, k, k, causal=True)),
        (True, "q_offset is required", lambda q, k: bs.attention(q, k, k, square)),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            torch.compile(attend, fullgraph=True, dynamic=is_dynamic, backend="aot_eager")(q, k)


def test_errors_come_on_every_device_under_the_compiler(on_four_workers):
    on_four_workers(errors_when_compiled)


def dropped_weights(is_compiled):
    q = spread(np.zeros((2, 2, 16, 8), "float32"), (BATCH, None))
    v = spread(np.tile(np.eye(16, dtype="float32"), (2, 2, 1, 1)), (BATCH, None))
    attend = scaled_dot_product_attention
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if is_compiled else attend
    torch.manual_seed(torch.distributed.get_rank())
    return attend(q, q, v, dropout_p=0.5).to_local().numpy() == 0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_replicas_of_the_stand_in_drop_the_same_weights(on_four_workers, is_compiled):
    first, its_replica, second, replica_of_second = on_four_workers(dropped_weights, is_compiled)
    assert (first == its_replica).all() and (second == replica_of_second).all()
    assert (first != second).any()
