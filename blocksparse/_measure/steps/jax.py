"""Against dense attention under `jax.jit`, on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from blocksparse._measure.steps.interface import Arrays, Framework, Sparse, Steps, heads_first


def steps_of(
    attend: Callable[..., Any], tensors: Sequence[Any], compiled: Callable[..., Any] = jax.jit
) -> Steps:
    @compiled
    def training(q: Any, k: Any, v: Any, d_out: Any, *others: Any) -> list[Any]:
        out, pull_back = jax.vjp(lambda *inputs: attend(*inputs, *others), q, k, v)
        return [out, *pull_back(d_out)]

    forward = compiled(attend)
    return Steps(
        lambda: jax.block_until_ready(forward(*tensors[:3], *tensors[4:])),
        lambda: jax.block_until_ready(training(*tensors)),
    )


def products(causal: bool, *inputs: Any) -> Any:
    q, k, v = (x.astype(jnp.float32) for x in inputs)
    scores = (q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3)
    if causal:
        scores = jnp.where(jnp.tri(q.shape[2], k.shape[2], dtype=bool), scores, -jnp.inf)
    return (jax.nn.softmax(scores) @ v).astype(inputs[0].dtype)


class Jax(Framework):
    name = f"JAX {jax.__version__}"

    def tensors(self, arrays: Arrays) -> Sequence[Any]:
        return [jax.device_put(x, jax.devices("cpu")[0]) for x in arrays]

    def sparse(self, sparse: Sparse, tensors: Sequence[Any]) -> Steps:
        return steps_of(sparse.attend, tensors)

    def dense_forms(self, arrays: Arrays, causal: bool) -> dict[str, Callable[[], Steps]]:
        own = partial(jax.nn.dot_product_attention, is_causal=causal)
        forms = {
            "matmul and softmax": lambda: steps_of(
                partial(products, causal), self.tensors(heads_first(arrays, repeat_keys=True))
            )
        }
        if arrays[0].dtype != "float16":  # for which it has no product on the CPU
            forms["dot_product_attention"] = lambda: steps_of(own, self.tensors(arrays))
        return forms
