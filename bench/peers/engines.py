"""The dense peers that only do inference, with as many threads as PyTorch, and so as ours.

Their inputs are q, k and v, each [batch, length, heads, size].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.peers import onnxruntime_steps, openvino_steps, torch_steps, zentorch_steps

Runs = dict[str, Callable[[], Any]]

# The peers that take PyTorch's tensors, as [batch, heads, length, size].
IN_TORCH: dict[str, Callable[..., Any]] = {
    "SDPA": partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True),
    "zentorch": zentorch_steps.attention,
}


def prompt(inputs: Sequence[np.ndarray], is_causal: bool) -> Runs:
    """With SDPA beside them."""
    threads, heads = torch.get_num_threads(), inputs[0].shape[2]
    runs = {
        name: torch_steps.step(partial(attend, is_causal=is_causal), inputs, train=False)
        for name, attend in IN_TORCH.items()
    }
    repeated = [x.repeat(heads // x.shape[2], axis=2) for x in inputs]
    runs["OpenVINO"] = openvino_steps.prompt(repeated, is_causal, threads)
    if is_causal and inputs[0].dtype == np.float32:
        runs["ONNX Runtime"] = onnxruntime_steps.causal(inputs[0], inputs[1], inputs[2], threads)
    return runs


def engines(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Runs:
    """One step of decoding, in float32."""
    return {
        "ONNX Runtime": onnxruntime_steps.causal(q, k, v, torch.get_num_threads()),
        "OpenVINO": openvino_steps.decoding(q, k, v, torch.get_num_threads()),
    }
