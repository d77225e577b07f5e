"""The routes of a process that uses TensorFlow."""

from functools import partial

from bench.cpu.routes import keras_layer
from bench.cpu.routes.features import Problem
from bench.cpu.routes.route import Call, Route, is_causal, the_op
from blocksparse._measure.steps.tensorflow import TensorFlow, eager_steps_of, products, steps_of


def _dense(problem: Problem) -> list[Call]:
    return [Call(partial(products, is_causal(problem), True), {}, has_heads_first=True)]


_GRAPH, _XLA = (partial(steps_of, xla=xla, device="CPU:0") for xla in (False, True))

FRAMEWORK = TensorFlow("CPU")
ROUTES = {
    "TF eager": Route(eager_steps_of, the_op, _dense),
    "TF graph": Route(_GRAPH, the_op, _dense),
    "TF XLA": Route(_XLA, the_op, _dense),
    "Keras TF eager": Route(eager_steps_of, keras_layer.ours, keras_layer.dense),
    "Keras TF graph": Route(_GRAPH, keras_layer.ours, keras_layer.dense),
}
