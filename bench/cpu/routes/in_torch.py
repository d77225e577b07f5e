"""The routes of a process that uses PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from bench.cpu.routes import hugging_face, keras_layer
from bench.cpu.routes.features import Problem
from bench.cpu.routes.route import Call, Route, is_causal, the_op
from blocksparse._measure.steps.interface import Steps
from blocksparse._measure.steps.torch import PyTorch, steps_of


def _dense(problem: Problem) -> list[Call]:
    options = {"is_causal": is_causal(problem)}
    return [Call(scaled_dot_product_attention, options, has_heads_first=True)]


def _compiled_steps_of(attend: Callable[..., Any], tensors: Sequence[Any]) -> Steps:
    torch.compiler.reset()  # or each call would first try the guards of all earlier cases
    return steps_of(torch.compile(attend, fullgraph=True, dynamic=False), tensors)


FRAMEWORK = PyTorch("cpu")
ROUTES = {
    "PyTorch eager": Route(steps_of, the_op, _dense),
    "PyTorch compiled": Route(_compiled_steps_of, the_op, _dense),
    "Keras PyTorch eager": Route(steps_of, keras_layer.ours, keras_layer.dense),
    "Transformers": Route(steps_of, hugging_face.ours, hugging_face.dense),
}
