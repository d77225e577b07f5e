"""`sharded_attention` over four local processes, and over groups of some of them."""

import functools
from unittest import mock

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import _kernels
from tests.sharded.problems import Problem, special_masks
from tests.sharded.sockets import LOOPBACK, listening_addresses
from tools.cases.inputs import normal
from tools.cases.oracle import assert_same_bits

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = pytest.mark.slow

WINDOW = bs.patterns.parse("causal & (window(40, 0) | sinks(4))").layout(512, block_size=16)


@functools.cache
def group_of(count):
    """The last processes, so that a rank in the group is not that in the world."""
    return None if count == 4 else dist.new_group(range(4 - count, 4))


def checkpointed(attend):
    from torch.utils.checkpoint import checkpoint

    return functools.partial(checkpoint, attend, use_reentrant=False)


def compiled(attend):
    return torch.compile(attend, backend="aot_eager")


def results(problem, dtype=torch.float32, wrap=lambda attend: attend):
    count = len(problem.positions)
    group, rank = group_of(count), dist.get_rank() - (4 - count)
    if rank < 0:
        return None
    inputs, others = (
        {name: torch.tensor(x) for name, x in some.items()}
        for some in problem.pieces(problem.positions[rank])
    )
    inputs = {n: (x.to(dtype) if x.ndim == 4 else x).requires_grad_() for n, x in inputs.items()}
    out, lse = wrap(problem.attend)(inputs, others, group=group)
    upstream = others["d_out"].to(dtype), others["d_lse"]
    gradients = torch.autograd.grad([out, lse], list(inputs.values()), upstream)
    named = {"out": out, "lse": lse, **dict(zip(inputs, gradients, strict=True))}
    return {name: x.detach().float().numpy() for name, x in named.items()}


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts_give_dense_attention(on_four_workers, seed):
    count = [4, 3, 2, 4, 3, 1][seed % 6]
    problem = Problem(seed, count)
    problem.check(on_four_workers(results, problem)[-count:])


@pytest.mark.parametrize("name", special_masks(2))
@pytest.mark.parametrize("count", [2, 3])
def test_special_layouts_and_their_bits(on_four_workers, name, count):
    problem = Problem(count, count, special_masks(count, blocks=3)[name], 64)
    first, second = (on_four_workers(results, problem)[-count:] for _ in "ab")
    problem.check(first)
    for one, other in zip(first, second, strict=True):
        assert_same_bits(one.values(), other.values())


@pytest.mark.parametrize("name", ["all keys travel", "no device has keys of its own"])
def test_bfloat16_and_checkpoints(on_four_workers, name):
    problem = Problem(0, 2, special_masks(2, blocks=3)[name], 64)
    problem.check(on_four_workers(results, problem, torch.bfloat16)[2:], 1.5e-2)
    problem.check(on_four_workers(results, problem, torch.float32, checkpointed)[2:])


def test_inside_a_compiled_function(on_four_workers):
    problem = Problem(1, 2)
    problem.check(on_four_workers(results, problem, torch.float32, compiled)[2:])


def tolerant_results():
    """Most queries have one key that holds nearly all their weight."""
    layout, x = bs.patterns.causal().layout(4096), 3 * torch.tensor(normal(0, (1, 4096, 1, 32))[0])
    partition = layout.partition(4)
    own, before = partition.positions[dist.get_rank()], _kernels.keys_left_out()
    _, lse = bs.sharded_attention(*[x[:, own]] * 3, partition, tolerance=0.1, return_lse=True)
    scores = x[0, own, 0].double() @ x[0, :, 0].double().T * 32**-0.5
    scores[torch.tensor(own[:, None] < np.arange(4096))] = -torch.inf
    return (scores.logsumexp(1) - lse[0, :, 0]).numpy(), _kernels.keys_left_out() - before


def test_a_tolerance_holds_for_the_whole_sequence(on_four_workers):
    for lost, left_out in on_four_workers(tolerant_results):
        assert lost.min() > -1e-4 and lost.max() < -np.log(0.9) and left_out > 0


def events(layout):
    """Of a training step: the rows that each exchange brings, its waits, and the op's calls."""
    from blocksparse._sharded import devices

    seen, exchange, attention = [], dist.all_to_all_single, devices.attention

    def noted_exchange(arriving, *arguments):
        seen.append(len(arriving))
        work = exchange(arriving, *arguments)
        return mock.Mock(wait=lambda: (seen.append("wait"), work.wait()))

    def noted_attention(*arguments, **options):
        seen.append("forward")
        out, lse = attention(*arguments, **options)
        out.register_hook(lambda _: seen.append("backward"))
        return out, lse

    x = [torch.randn(1, layout.shape[1] // 4, 1, 8, requires_grad=True) for _ in "qkv"]
    with (
        mock.patch.object(dist, "all_to_all_single", noted_exchange),
        mock.patch.object(devices, "attention", noted_attention),
    ):
        bs.sharded_attention(*x, layout.partition(4)).sum().backward()
    return seen


def test_only_the_needed_keys_travel(on_four_workers):
    forward = [x[:2] for x in on_four_workers(events, WINDOW)]
    assert forward == [[0, 0], [64, 64], [64, 64], [64, 64]]  # three blocks, and that of the sinks


def test_own_keys_are_computed_while_the_others_travel(on_four_workers):
    for seen in on_four_workers(events, bs.patterns.causal().layout(4096)):
        steps = " ".join("start" if isinstance(x, int) else x for x in seen)
        forward = "start start forward wait wait forward"
        assert steps == f"{forward} backward start start backward wait wait"


def error_of(wrong_rank, rows=128, heads=2, layout=WINDOW, count=4, grad=False, **options):
    """With those arguments on one device, or on all."""
    if wrong_rank not in (None, dist.get_rank()):
        rows, heads, layout, count, grad, options = 128, 2, WINDOW, 4, False, {}
    x = torch.zeros(1, rows, heads, 8, requires_grad=grad)
    with (
        mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError("it has begun")),
        pytest.raises(ValueError) as caught,
    ):
        bs.sharded_attention(x, x, x, layout.partition(count), **options)
    return str(caught.value)


@pytest.mark.parametrize("wrong_rank", [None, 3])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 120}, "q must have this device's 128 rows of the sequence"),
        ({"count": 2}, "partition is for 2 devices, but the process group has 4"),
        ({"key_mask": np.ones((1, 512), bool)}, "key_mask must have this device's 128 rows"),
        ({"key_mask": -np.ones((1, 128), int)}, "additive mask"),
        ({"segment_ids": np.ones(128, int)}, "segment_ids must have shape [batch, rows]"),
        ({"dropout": 0.1, "seed": 1}, "cannot take dropout"),
    ],
)
def test_bad_arguments_are_errors_on_every_device(on_four_workers, wrong_rank, arguments, message):
    for error in on_four_workers(functools.partial(error_of, wrong_rank, **arguments)):
        assert message in error


@pytest.mark.parametrize(
    "arguments",
    [
        {"heads": 1},
        {"grad": True},
        {"layout": bs.patterns.causal().layout(512, block_size=16)},
        {"key_mask": np.ones((1, 128), bool)},
    ],
)
def test_devices_that_disagree_all_fail(on_four_workers, arguments):
    for error in on_four_workers(functools.partial(error_of, 2, **arguments)):
        assert "all devices must pass the same" in error and "Device 2 has" in error


def empty_batch():
    x = torch.zeros(0, 128, 2, 8, requires_grad=True)
    bs.sharded_attention(x, x, x, WINDOW.partition(4)).sum().backward()
    return x.grad.shape


def test_an_empty_batch(on_four_workers):
    assert set(on_four_workers(empty_batch)) == {(0, 128, 2, 8)}


def test_the_workers_listen_on_the_loopback_address_only(on_four_workers):
    assert on_four_workers(listening_addresses) == [{LOOPBACK}] * 4
