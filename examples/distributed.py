"""Sparse attention on two workers: each takes half of the batch, or half of one long sequence.

Without TF_CONFIG in the environment, this starts both workers on this machine.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import blocksparse as bs

WORKERS, BATCH, LENGTH, HEADS, SIZE = 2, 2, 1024, 2, 16
LAYOUT = bs.patterns.parse("causal & (window(127, 0) | sinks(4))").layout(LENGTH, block_size=32)
SPLIT_AXIS = {"batch": 0, "sequence": 1}


def initial_weights() -> np.ndarray:
    return np.random.default_rng(0).normal(0, SIZE**-0.5, (3, SIZE, HEADS, SIZE)).astype("float32")


def whole_input() -> np.ndarray:
    return np.random.default_rng(1).standard_normal((BATCH, LENGTH, SIZE), np.float32)


def loss_of(weights: tf.Variable, x: tf.Tensor, split: str | None = None) -> tf.Tensor:
    """This worker's part of the mean squared error of reconstructing `x`."""
    q, k, v = tf.unstack(tf.einsum("ble,nehd->nblhd", x, weights))
    first_query = 0
    if split == "sequence":
        # Each worker attends from its own queries to everyone's keys.
        replica = tf.distribute.get_replica_context()
        k, v = (replica.all_gather(own, axis=1) for own in (k, v))
        first_query = replica.replica_id_in_sync_group * x.shape[1]
    out = bs.attention(q, k, v, LAYOUT, q_offset=first_query)
    return tf.reduce_sum((tf.reduce_sum(out, axis=2) - x) ** 2) / (BATCH * LENGTH * SIZE)


def work(split: str, steps: int, output: Path | None) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = tf.Variable(initial_weights())
    parts = np.split(whole_input(), strategy.num_replicas_in_sync, SPLIT_AXIS[split])
    inputs = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(parts[context.replica_id_in_sync_group])
    )

    def on_replica(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = loss_of(weights, x, split)
        return loss, tape.gradient(loss, weights)

    @tf.function
    def step() -> tuple[tf.Tensor, tf.Tensor]:
        loss, gradient = (
            strategy.reduce("SUM", x, None) for x in strategy.run(on_replica, (inputs,))
        )
        weights.assign_sub(2.0 * gradient)
        return loss, gradient

    for n in range(steps):
        loss, gradient = step()
        if strategy.cluster_resolver.task_id == 0:
            print(f"step {n}: loss {loss:.4f}", flush=True)
            if n == 0 and output:
                np.save(output, gradient)


def launch() -> int:
    with socket.socket() as first, socket.socket() as second:  # finds two free ports
        for port in (first, second):
            port.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in (first, second)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(WORKERS)]
    workers = [
        subprocess.Popen(
            [sys.executable, *sys.argv], env=os.environ | {"TF_CONFIG": json.dumps(config)}
        )
        for config in configs
    ]
    try:
        return int(any(os.wait()[1] for _ in workers))
    finally:
        for worker in workers:  # one that is left would wait for the other for ever
            worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SPLIT_AXIS)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", type=Path, help="saves the first step's gradient, as .npy")
    options = parser.parse_args()
    if "TF_CONFIG" not in os.environ:
        sys.exit(launch())
    work(options.split, options.steps, options.output)


if __name__ == "__main__":
    main()
