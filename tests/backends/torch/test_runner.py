"""A runner keeps its last call, of which nothing may reach the next."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

torch = pytest.importorskip("torch")
from torch.nn.attention.bias import causal_lower_right  # noqa: E402

from blocksparse._backends.torch import calls  # noqa: E402
from blocksparse.torch import scaled_dot_product_attention  # noqa: E402
from tests.backends.torch.test_attention import assert_close  # noqa: E402
from tests.backends.torch.test_eager import Watching  # noqa: E402

LAYOUT = bs.patterns.causal().layout(40, block_size=8)
USUAL = {"q_len": 3, "k_len": 30, "offset": 20, "scale": 0.3, "softcap": None, "sinks": [0.5, 2.0]}
CHANGES = [
    {},
    {"q_len": 9},
    {"k_len": 21},
    {"offset": 7},
    {"scale": 0.1},
    {"softcap": 0.5},
    {"sinks": [-np.inf, -1.0]},
    {"sinks": None},
    {"is_strided": True},
    {"has_tensors": True},
    {"dtype": torch.float16},
]


def case(tensor, change):
    """A function that makes a call, and asserts that it is right."""
    own = USUAL | change
    arrays = normal(0, *[(2, own[name], 2, 8) for name in ("q_len", "k_len", "k_len")])
    q, k, v = [tensor(x).to(own.get("dtype", torch.float32)) for x in arrays]
    if "is_strided" in own:
        k = k.transpose(1, 2).contiguous().transpose(1, 2)
    options = {"q_offset": own["offset"], "scale": own["scale"]}
    if "has_tensors" in own:
        options = {name: tensor(x) for name, x in options.items()}
    visible = np.tri(own["q_len"], own["k_len"], own["offset"], bool)
    want, *_, lse = oracle.attention(*arrays, arrays[0], visible, own["scale"], own["softcap"])
    if own["sinks"]:
        options["sink_logits"] = tensor(own["sinks"])
        want = want / (1 + np.exp(own["sinks"] - lse))[..., None]

    def check():
        out = bs.attention(q, k, v, LAYOUT, softcap=own["softcap"], **options)
        oracle.assert_close(out.float().cpu().numpy(), want, 2e-3 if "dtype" in own else 2e-5)

    return check


def test_any_call_may_follow_any_other(tensor):
    for first, second in permutations([case(tensor, x) for x in CHANGES], 2):
        first()
        second()


def test_threads_may_share_a_layout(tensor):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda check: check(), [case(tensor, x) for x in CHANGES] * 20))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("v", (2, 29, 2, 8), "v must have shape"), ("sink_logits", (3,), "sink_logits must have")],
)
def test_a_bad_call_is_refused_each_time(tensor, name, shape, message):
    check, (x, bad) = case(tensor, {}), map(tensor, normal(0, (2, 30, 2, 8), shape))
    inputs = {"q": x[:, :3], "k": x, "v": x, "scale": 0.3, "sink_logits": x[0, 0, :, 0]}
    check()
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            bs.attention(**inputs | {name: bad}, layout=LAYOUT, q_offset=20)
    check()


@pytest.mark.parametrize("has_heads_inside", [False, True])
def test_heads_may_come_first_in_training(tensor, has_heads_inside):
    """The stand-in's route on the device under test, with the scale and the offset by value."""
    *arrays, d_out = normal(0, (2, 9, 4, 8), (2, 30, 2, 8), (2, 30, 2, 8), (2, 9, 4, 8))
    want = oracle.attention(*arrays, d_out, np.tri(9, 30, 21, bool), 0.3)[:4]
    given = [tensor(x).transpose(1, 2) for x in (*arrays, d_out)]
    *leaves, upstream = [x if has_heads_inside else x.contiguous() for x in given]
    leaves, visible = [x.requires_grad_() for x in leaves], causal_lower_right(9, 30)
    out = scaled_dot_product_attention(*leaves, visible, scale=0.3, enable_gqa=True)
    results = [out, *torch.autograd.grad(out, leaves, upstream)]
    assert_close([x.transpose(1, 2) for x in results], want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sinks_that_join_in_place_give_the_bits_of_their_op(monkeypatch, dtype):
    x, sinks = map(torch.tensor, normal(0, (2, 40, 3, 8), (3,)))

    def attend():
        return bs.attention(*[x.to(dtype)] * 3, LAYOUT, sink_logits=sinks, return_lse=True)

    with Watching():
        want = attend()
    launches, launch = [], calls.launch
    monkeypatch.setattr(calls, "launch", lambda *x: launches.append(x) or launch(*x))
    assert all(map(torch.equal, attend(), want)) and len(launches) == 1


def test_sinks_under_a_tolerance_leave_q_where_it_lies(monkeypatch):
    x, sinks = map(torch.tensor, normal(0, (2, 40, 3, 8), (3,)))
    seen, launch = [], calls.launch
    monkeypatch.setattr(calls, "launch", lambda *x: seen.append(x[1]) or launch(*x))
    out = bs.attention(x, x, x, LAYOUT, sink_logits=sinks.requires_grad_(), tolerance=0.1)
    assert seen[0]["q"].data_ptr() == x.data_ptr()
    with pytest.raises(NotImplementedError, match="tolerance"):
        out.sum().backward()
