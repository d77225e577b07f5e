"""A problem's results under a strategy. As a program, one of two workers with `TF_CONFIG`."""

import pickle
import sys
from pathlib import Path

import tensorflow as tf

import blocksparse as bs
from tests.sharded.sockets import LOOPBACK, listening_addresses


def results(strategy, problem, dtype="float32", is_traced=False):
    """Of each replica of this process."""

    def pieces_of(context):
        pieces = problem.pieces(problem.positions[context.replica_id_in_sync_group])
        return tf.nest.map_structure(
            lambda x: tf.cast(x, dtype) if x.ndim == 4 else tf.constant(x), pieces
        )

    def on_replica(inputs, others):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            out, lse = problem.attend(inputs, others)
        gradients = tape.gradient([out, lse], inputs, [others["d_out"], others["d_lse"]])
        return {"out": out, "lse": lse, **gradients}

    def step():
        return strategy.experimental_local_results(strategy.run(on_replica, pieces))

    pieces = strategy.experimental_distribute_values_from_function(pieces_of)
    got = tf.function(step, autograph=False)() if is_traced else step()
    return tf.nest.map_structure(lambda x: x.numpy(), got)


def _error_where_one_piece_is_short(strategy):
    partition = bs.patterns.causal().layout(256).partition(2)
    x = tf.ones([1, (128, 100)[strategy.cluster_resolver.task_id], 1, 8])
    step = tf.function(lambda: strategy.run(lambda: x + bs.sharded_attention(x, x, x, partition)))
    try:
        step()
    except tf.errors.OpError as error:
        return error.message


def main(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert listening_addresses() == {LOOPBACK}
    problems = pickle.loads((folder / "problems").read_bytes())
    got = [results(strategy, x, dtype, is_traced=True)[0] for x, dtype in problems]
    answer = got, _error_where_one_piece_is_short(strategy)
    (folder / str(strategy.cluster_resolver.task_id)).write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
