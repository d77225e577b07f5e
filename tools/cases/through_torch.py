"""Runs a raw op on arrays through the PyTorch binding, which is the tests' way to a GPU."""

import numpy as np
import torch

from blocksparse._backends.torch import calls
from tools.cases.strides import memory_of


def _tensor(x, device):
    """With the strides of `x`, and as far from a 16-byte boundary."""
    if x.flags.c_contiguous:
        return calls.from_numpy(x, device)
    (flat, strides), lead = memory_of(x), x.ctypes.data % 16 // x.itemsize
    memory = calls.from_numpy(np.append(np.zeros(lead, x.dtype), flat), device)
    return memory.as_strided(x.shape, strides, lead)


def _array(x):
    return x.float().cpu().numpy().astype(calls.type_name(x))


def through_torch(device, op, inputs, attributes, allow_tf32=False):
    torch.set_float32_matmul_precision("high" if allow_tf32 else "highest")
    outputs = calls.run(op, {k: _tensor(x, device) for k, x in inputs.items()}, attributes)
    return [*map(_array, outputs)]
