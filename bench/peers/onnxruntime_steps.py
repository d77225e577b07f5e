"""ONNX Runtime's GroupQueryAttention as a function that can be timed. It has no bfloat16."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at the import

import onnx
import onnxruntime


def _session(feeds: dict[str, np.ndarray], heads: int, kv_heads: int, threads: int) -> Any:
    make, outputs = onnx.helper, ["out", "present_key", "present_value"]
    counts = {"num_heads": heads, "kv_num_heads": kv_heads}
    graph = make.make_graph(
        [make.make_node("GroupQueryAttention", feeds, outputs, domain="com.microsoft", **counts)],
        "attention",
        [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads spin between steps, but not on into the turn of a rival.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def causal(q: np.ndarray, k: np.ndarray, v: np.ndarray, threads: int) -> Callable[[], Any]:
    """For a prompt, or for its last query alone; all are [1, length, heads, size].

    As in ONNX Runtime's own generation loop, every tensor is bound once, and the op writes the new
    keys into the cache that holds the past ones.
    """
    (_, q_len, heads, _), (_, k_len, kv_heads, _) = q.shape, k.shape
    new = {"query": q, "key": k[:, -q_len:], "value": v[:, -q_len:]}
    feeds = {
        **{name: x.reshape(1, q_len, -1) for name, x in new.items()},
        "past_key": k.swapaxes(1, 2).copy(),
        "past_value": v.swapaxes(1, 2).copy(),
        "seqlens_k": np.array([k_len - 1], np.int32),
        "total_sequence_length": np.array(k_len, np.int32),
    }
    session, out = _session(feeds, heads, kv_heads, threads), np.empty_like(q)
    outputs = {
        "out": out.reshape(1, q_len, -1),
        "present_key": feeds["past_key"],
        "present_value": feeds["past_value"],
    }
    binding = session.io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for name, x in outputs.items():
        binding.bind_output(name, "cpu", 0, np.float32, x.shape, x.ctypes.data)

    def run() -> list[np.ndarray]:
        session.run_with_iobinding(binding)
        return [out]

    return run
