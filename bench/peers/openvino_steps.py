"""OpenVINO's attention as a function that can be timed, in the type of its inputs."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# The import of OpenVINO reports itself to its makers, unless this module seems to be missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

_TYPES = {"float32": ov.Type.f32, "bfloat16": ov.Type.bf16}


def _request(model: Any, inputs: list[np.ndarray], threads: int) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer
        "ENABLE_CPU_PINNING": False,  # the rivals share this process
        "INFERENCE_PRECISION_HINT": _TYPES[inputs[0].dtype.name],
        "KV_CACHE_PRECISION": "f32",  # 8 bits by default
    }
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()
    for index, x in enumerate(inputs):
        tensor = ov.Tensor(model.input(index).element_type, x.shape)
        tensor.data.view(x.dtype)[...] = x  # OpenVINO shows bfloat16 as another type of two bytes
        request.set_input_tensor(index, tensor)
    return request


def _prompt(inputs: list[np.ndarray], threads: int, is_causal: bool) -> Any:
    """With fixed shapes and no cache, which is its fastest form."""
    parameters = [ops.parameter(x.shape, _TYPES[x.dtype.name]) for x in inputs]
    out = ops.scaled_dot_product_attention(*parameters, causal=is_causal)
    return _request(ov.Model([out], parameters), inputs, threads)


def _cached(name: str, new: Any, beams: Any, heads: int) -> tuple[Any, Any]:
    """The keys so far, for each head, and the node that stores them."""
    shape = new.get_partial_shape()
    kv_heads, size = shape[1].get_length(), shape[3].get_length()
    info = ov.op.util.VariableInfo()
    info.variable_id, info.data_shape, info.data_type = name, shape, ov.Type.f32
    variable = ov.op.util.Variable(info)
    past = ops.read_value(ops.constant(np.zeros((1, kv_heads, 0, size), np.float32)), variable)
    whole = ops.concat([ops.gather(past, beams, 0), new], 2)
    store = ops.assign(whole, variable)
    if heads == kv_heads:
        return whole, store
    copies = ops.multiply(ops.unsqueeze(whole, 2), np.ones((1, 1, heads // kv_heads, 1, 1), "f"))
    return ops.reshape(copies, [0, heads, -1, size], True), store


def _step(inputs: list[np.ndarray], threads: int) -> Any:
    """The graph of an exported language model, which OpenVINO fuses into its decoding kernel."""
    q, k, v = (ops.parameter([-1, x.shape[1], -1, x.shape[3]], np.float32) for x in inputs)
    beams, heads = ops.parameter([-1], np.int32), inputs[0].shape[1]
    keys, store_keys = _cached("k", k, beams, heads)
    values, store_values = _cached("v", v, beams, heads)
    out = ops.result(ops.scaled_dot_product_attention(q, keys, values))
    model = ov.Model([out], [store_keys, store_values], [q, k, v, beams])
    request = _request(model, [*(x[:, :, -1:] for x in inputs), np.zeros(1, np.int32)], threads)
    nodes = request.get_compiled_model().get_runtime_model().get_ops()
    if not any(x.get_rt_info()["layerType"] == "ScaledDotProductAttention" for x in nodes):
        raise AssertionError("OpenVINO has not fused the attention")
    for state in request.query_state():
        state.state = ov.Tensor(inputs["qkv".index(state.name)][:, :, :-1].copy())
    return request


def _timed(request: Any, dtype: Any) -> Callable[[], Any]:
    return lambda: [request.infer(share_outputs=True)[0].view(dtype).swapaxes(1, 2)]


def prompt(inputs: list[np.ndarray], is_causal: bool, threads: int) -> Callable[[], Any]:
    request = _prompt([x.swapaxes(1, 2) for x in inputs], threads, is_causal)
    return _timed(request, inputs[0].dtype)


def decoding(q: np.ndarray, k: np.ndarray, v: np.ndarray, threads: int) -> Callable[[], Any]:
    """One query in float32.

    The cache is the model's state. So each run adds a key to it, and only the first has the rivals'
    result.
    """
    return _timed(_step([x.swapaxes(1, 2) for x in (q, k, v)], threads), q.dtype)
