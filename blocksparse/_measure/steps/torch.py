"""Against PyTorch's `scaled_dot_product_attention`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from blocksparse._backends.torch.calls import from_numpy
from blocksparse._measure.steps.interface import Arrays, Framework, Sparse, Steps, heads_first

_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def steps_of(attend: Callable[..., Any], tensors: Sequence[Any]) -> Steps:
    inputs, others = [x.detach().requires_grad_() for x in tensors[:3]], tensors[4:]

    def training() -> list[Any]:
        out = attend(*inputs, *others)
        return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]

    return Steps(partial(attend, *tensors[:3], *others), training)


class PyTorch(Framework):
    name = f"PyTorch {torch.__version__}"
    stores_scores = False
    out_of_memory = (MemoryError, torch.cuda.OutOfMemoryError)

    def __init__(self, device: str) -> None:
        self._device, self.on_gpu = device, device != "cpu"

    def tensors(self, arrays: Arrays) -> Sequence[Any]:
        return [from_numpy(x, self._device) for x in arrays]

    def sparse(self, sparse: Sparse, tensors: Sequence[Any]) -> Steps:
        return steps_of(sparse.attend, tensors)

    def _has_fused_kernel(self, attend: Callable[..., Any], arrays: Arrays) -> bool:
        try:
            with sdpa_kernel(_FUSED), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                steps_of(attend, self.tensors(heads_first([x[:1, :8] for x in arrays]))).training()
        except (RuntimeError, TypeError):
            return False
        return True

    def dense_forms(self, arrays: Arrays, causal: bool) -> dict[str, Callable[[], Steps]]:
        plain = partial(scaled_dot_product_attention, is_causal=causal)
        grouped = partial(plain, enable_gqa=True)

        def widened(*inputs: Any) -> Any:
            """Faster on a processor that has no arithmetic of half precision."""
            return plain(*(x.float() for x in inputs)).to(inputs[0].dtype)

        def make(attend: Callable[..., Any]) -> Steps:
            return steps_of(attend, self.tensors(heads_first(arrays, attend is not grouped)))

        forms: dict[str, Callable[..., Any]] = {"SDPA": plain}
        if arrays[1].shape[2] < arrays[0].shape[2] and self._has_fused_kernel(grouped, arrays):
            forms["SDPA with enable_gqa"] = grouped
        if arrays[0].itemsize < 4 and not self.on_gpu:
            forms["SDPA through float32"] = widened
        return {name: partial(make, attend) for name, attend in forms.items()}

    def threads(self) -> int:
        return torch.get_num_threads()

    def wait(self) -> None:
        getattr(torch, self._device).synchronize()

    def memory_rise(self, run: Callable[[], object]) -> int | None:
        if not self.on_gpu:
            return super().memory_rise(run)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
