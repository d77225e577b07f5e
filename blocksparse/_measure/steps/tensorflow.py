"""Against dense attention in a `tf.function`, with XLA and without."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from blocksparse._measure.steps.interface import Arrays, Framework, Sparse, Steps, heads_first


def _training(attend: Callable[..., Any], *tensors: Any) -> list[Any]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(tensors[:3])
        out = attend(*tensors[:3], *tensors[4:])
    return [out, *tape.gradient(out, tensors[:3], tensors[3])]


def eager_steps_of(attend: Callable[..., Any], tensors: Sequence[Any]) -> Steps:
    return Steps(partial(attend, *tensors[:3], *tensors[4:]), partial(_training, attend, *tensors))


def steps_of(attend: Callable[..., Any], tensors: Sequence[Any], xla: bool, device: str) -> Steps:
    def run(function: Callable[..., Any], *inputs: Any) -> Any:
        with tf.device(device):
            return function(*inputs)

    compiled = partial(tf.function, jit_compile=xla, autograph=False)
    return Steps(
        partial(run, compiled(attend), *tensors[:3], *tensors[4:]),
        partial(run, compiled(lambda *tensors: _training(attend, *tensors)), *tensors),
    )


def products(causal: bool, widened: bool, *inputs: Any) -> Any:
    q, k, v = (tf.cast(x, tf.float32) for x in inputs) if widened else inputs
    scores = tf.matmul(q * q.shape[-1] ** -0.5, k, transpose_b=True)
    if causal:
        later = tf.range(q.shape[2])[:, None] < tf.range(k.shape[2])
        scores += tf.cast(later, scores.dtype) * -3e4
    return tf.cast(tf.nn.softmax(scores) @ v, inputs[0].dtype)


class TensorFlow(Framework):
    name = f"TensorFlow {tf.__version__}"
    out_of_memory = (MemoryError, tf.errors.ResourceExhaustedError)

    def __init__(self, device: str) -> None:
        self._device, self.on_gpu = f"{device}:0", device != "CPU"

    def tensors(self, arrays: Arrays) -> Sequence[Any]:
        with tf.device(self._device):
            return [tf.identity(x) for x in arrays]

    def sparse(self, sparse: Sparse, tensors: Sequence[Any]) -> Steps:
        return steps_of(sparse.attend, tensors, False, self._device)

    def dense_forms(self, arrays: Arrays, causal: bool) -> dict[str, Callable[[], Steps]]:
        def make(xla: bool) -> Steps:
            tensors = self.tensors(heads_first(arrays, repeat_keys=True))
            return steps_of(partial(products, causal, not self.on_gpu), tensors, xla, self._device)

        name = "matmul and softmax"
        return {name: partial(make, False), f"{name} under XLA": partial(make, True)}

    def wait(self) -> None:
        if self.on_gpu:
            tf.test.experimental.sync_devices()

    def memory_rise(self, run: Callable[[], object]) -> int | None:
        if not self.on_gpu:
            return super().memory_rise(run)
        tf.config.experimental.reset_memory_stats(self._device)
        before = tf.config.experimental.get_memory_info(self._device)["current"]
        run()
        self.wait()
        return tf.config.experimental.get_memory_info(self._device)["peak"] - before
