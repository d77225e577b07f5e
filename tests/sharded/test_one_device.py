"""What needs no second device: a partition for one, and the checks of arguments."""

import inspect

import numpy as np
import pytest

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

LAYOUT = bs.patterns.causal().layout(32, block_size=8)
(X,) = normal(0, (1, 32, 2, 8))
REFUSED = sorted(
    inspect.signature(bs.attention).parameters.keys()
    - inspect.signature(bs.sharded_attention).parameters.keys()
    - {"layout", "seed"}
)


def test_one_device_needs_no_group(framework):
    x = framework.tensor(X)
    got = bs.sharded_attention(x, x, x, LAYOUT.partition(1), dropout=0.0, seed=3, bias=None)
    oracle.assert_close(got, oracle.attention(X, X, X, X, np.tri(32, dtype=bool), 8**-0.5)[0])


def test_errors(framework):
    x, one = framework.tensor(X), LAYOUT.partition(1)
    with pytest.raises(ValueError, match=r"partition is for 2 devices, but a .* has 1"):
        bs.sharded_attention(x[:, :16], x[:, :16], x[:, :16], LAYOUT.partition(2))
    with pytest.raises(ValueError, match=r"v must have this device's 32 rows .* got 16"):
        bs.sharded_attention(x, x, x[:, :16], one)
    with pytest.raises(TypeError, match=r"got Layout; pass layout\.partition"):
        bs.sharded_attention(x, x, x, LAYOUT)
    with pytest.raises((TypeError, ValueError), match="group"):
        bs.sharded_attention(x, x, x, one, group="tokens")
    with pytest.raises(TypeError, match="unexpected keyword argument 'sclae'"):
        bs.sharded_attention(x, x, x, one, sclae=1.0)
    for name in REFUSED:
        with pytest.raises(ValueError, match=f"cannot take {name};"):
            bs.sharded_attention(x, x, x, one, **{name: 1})
