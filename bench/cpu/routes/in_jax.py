"""The routes of a process that uses JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import keras

from bench.cpu.routes import keras_layer
from bench.cpu.routes.features import Problem
from bench.cpu.routes.route import Call, Route, is_causal, the_op
from blocksparse._measure.steps.interface import Steps
from blocksparse._measure.steps.jax import Jax, products, steps_of


def _dense(problem: Problem) -> list[Call]:
    return [
        Call(jax.nn.dot_product_attention, {"is_causal": is_causal(problem)}),
        Call(partial(products, is_causal(problem)), {}, has_heads_first=True),
    ]


def _stateless_steps_of(attend: Callable[..., Any], tensors: Sequence[Any]) -> Steps:
    def stateless(*inputs: Any) -> Any:
        with keras.StatelessScope():
            return attend(*inputs)

    return steps_of(stateless, tensors)


FRAMEWORK = Jax()
ROUTES = {
    "JAX eager": Route(partial(steps_of, compiled=lambda step: step), the_op, _dense),
    "JAX jit": Route(steps_of, the_op, _dense),
    "Keras JAX jit": Route(_stateless_steps_of, keras_layer.ours, keras_layer.dense),
}
