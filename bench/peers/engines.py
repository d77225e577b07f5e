"""The inference engines that serve as peers on dense causal attention in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.peers import onnxruntime_steps, openvino_steps


def engines(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, Callable[[], Any]]:
    """With as many threads as PyTorch, and so as ours."""
    return {
        "ONNX Runtime": onnxruntime_steps.causal(q, k, v, torch.get_num_threads()),
        "OpenVINO": openvino_steps.causal(q, k, v, torch.get_num_threads()),
    }
