from typing import Any, NamedTuple

import pytest


@pytest.fixture
def tensor(request):
    """Makes PyTorch's tensors on the device under test."""
    import torch

    device = request.config.getoption("--torch-device") or "cpu"
    torch.set_float32_matmul_precision("highest")
    torch.compiler.reset()
    return lambda x, **options: torch.tensor(x, device=device, **options)


class Framework(NamedTuple):
    tensor: Any
    kind: type
    compile: Any


@pytest.fixture(params=["tensorflow", "torch", "jax"])
def framework(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        module.compiler.reset()
        return Framework(
            module.tensor, module.Tensor, module.compile(fullgraph=True, backend="aot_eager")
        )
    if request.param == "jax":
        return Framework(module.numpy.asarray, module.Array, module.jit)
    return Framework(module.constant, module.Tensor, module.function(jit_compile=True))
