"""`sharded_attention` under `tf.distribute`. test_tensorflow.py runs this in a new process."""

import pytest
import tensorflow as tf

import blocksparse as bs
from tests.sharded.problems import Problem, special_masks
from tests.sharded.replicas import results
from tools.cases.oracle import assert_same_bits

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
# The collectives of one process cannot serve strategies of different sizes.
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])


@pytest.mark.parametrize("seed", range(4))
def test_random_layouts_give_dense_attention(seed):
    problem = Problem(200 + seed, 3)
    problem.check(results(STRATEGY, problem, is_traced=seed == 0))


@pytest.mark.parametrize("name", special_masks(2))
def test_special_layouts_and_their_bits(name):
    problem = Problem(3, 3, special_masks(3, blocks=3)[name], 64)
    first, second = (results(STRATEGY, problem) for _ in "ab")
    problem.check(first)
    for one, other in zip(first, second, strict=True):
        assert_same_bits(one.values(), other.values())


def test_bfloat16():
    problem = Problem(0, 3, special_masks(3, blocks=3)["all keys travel"], 64)
    problem.check(results(STRATEGY, problem, "bfloat16"), 1.5e-2)


def test_lengths_are_checked_when_they_are_known():
    partition = bs.patterns.causal().layout(384).partition(3)

    def step(first, second):
        pieces = STRATEGY.experimental_distribute_values_from_function(
            lambda at: (first, first, second)[at.replica_id_in_sync_group]
        )
        return STRATEGY.run(lambda x: bs.sharded_attention(x, x, x, partition), [pieces]).values

    whole, short = tf.ones([1, 128, 1, 8]), tf.ones([1, 100, 1, 8])
    with pytest.raises(ValueError, match="q must have this device's 128 rows"):
        step(whole, short)
    traced = tf.function(step, [tf.TensorSpec([None, None, 1, 8])] * 2, autograph=False)
    assert all(abs(x - whole).numpy().max() < 1e-6 for x in traced(whole, whole))
    with pytest.raises(tf.errors.InvalidArgumentError, match="its 128 rows of the sequence"):
        traced(whole, short)
    with pytest.raises(ValueError, match=r"inside strategy\.run"), STRATEGY.scope():
        bs.sharded_attention(whole, whole, whole, partition)
