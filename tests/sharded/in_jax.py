"""`sharded_attention` in JAX. tests/backends/jax/test_devices.py runs this with four devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import blocksparse as bs
from tests.backends.jax.on_devices import DEVICES, shard_map
from tests.sharded.problems import BY_ROWS, Problem, special_masks
from tools.cases.oracle import assert_same_bits


def results(problem, dtype="float32", mesh=None, rows=None, wrap=lambda f: f):
    """As if one device held all the pieces."""
    mesh = mesh or Mesh(DEVICES.ravel()[: len(problem.positions)], ["tokens"])
    rows = rows or P(None, "tokens")
    inputs, others = problem.pieces(problem.positions.ravel())
    inputs = {name: x.astype(dtype) if x.ndim == 4 else x for name, x in inputs.items()}
    attend = shard_map(
        wrap(lambda *x: problem.attend(*x, group="tokens")),
        mesh=mesh,
        in_specs=tuple({x: rows if x in BY_ROWS else P() for x in y} for y in (inputs, others)),
        out_specs=rows,
    )

    @jax.jit
    def step(inputs):
        (out, lse), pull = jax.vjp(lambda x: attend(x, others), inputs)
        return {"out": out, "lse": lse, **pull((others["d_out"].astype(dtype), others["d_lse"]))[0]}

    first = step(inputs)
    assert_same_bits(first.values(), step(inputs).values())
    return [first]


@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_give_dense_attention(seed):
    problem = Problem(100 + seed, 4 - seed % 3)
    problem.check(results(problem))


@pytest.mark.parametrize("name", special_masks(2))
def test_special_layouts(name):
    problem = Problem(3, 3, special_masks(3, blocks=3)[name], 64)
    problem.check(results(problem))


def test_bfloat16_in_a_checkpoint_beside_a_sharded_batch():
    problem = Problem(0, 2, special_masks(2, blocks=3)["all keys travel"], 64)
    assert len(problem.inputs["q"]) == 2
    mesh, rows = Mesh(DEVICES, ["data", "tokens"]), P("data", "tokens")
    problem.check(results(problem, "bfloat16", mesh, rows, jax.checkpoint), 1.5e-2)


def lowered(length, count):
    layout = bs.patterns.parse("causal & (window(40, 0) | sinks(4))").layout(512, block_size=16)
    attend = shard_map(
        lambda x: bs.sharded_attention(x, x, x, layout.partition(count), group="tokens"),
        mesh=Mesh(DEVICES.ravel(), ["tokens"]),
        in_specs=P(None, "tokens"),
        out_specs=P(None, "tokens"),
    )
    return jax.jit(attend).lower(np.zeros((1, length, 2, 8), "float32"))


def test_only_the_needed_keys_travel():
    text = lowered(512, 4).as_text()
    assert not re.search("all_gather|all_to_all|all_reduce", text)
    blocks = re.findall(r"collective_permute.*\(tensor<1x(\d+)x16x2x8xf32>\)", text)
    assert blocks == ["4", "1", "1"] * 2  # to the next device, and the sinks to the two after it


def test_errors_come_while_tracing():
    with pytest.raises(ValueError, match="q must have this device's 128 rows"):
        lowered(256, 4)
    with pytest.raises(ValueError, match="for 2 devices, but the axis 'tokens' has 4"):
        lowered(512, 2)
