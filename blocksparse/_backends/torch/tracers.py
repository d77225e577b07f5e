"""What is recording or transforming PyTorch's calls. PyTorch has no public way to ask."""

from collections.abc import Mapping

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import _profiler_enabled, forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._device import DeviceContext

_SHOWS_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")


def in_transform() -> bool:
    """Inside one of `torch.func`'s."""
    return _are_functorch_transforms_active()


def in_functionalize() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(x.key() == torch._C._functorch.TransformType.Functionalize for x in levels)


def is_recording() -> bool:
    return (
        is_compiling()
        or torch.jit.is_tracing()
        or _len_torch_dispatch_stack() > 0
        or get_proxy_mode() is not None
    )


def any_active() -> bool:
    return is_recording() or in_transform()


def is_intercepted() -> bool:
    """By a tracer, a transform, a mode or a tangent, which could change what an operator does."""
    return bool(
        is_dynamo_compiling()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or (_len_torch_function_stack() and _has_function_mode())
        or forward_ad._current_level >= 0
    )


def is_unobserved() -> bool:
    """Nothing would see an operator's call."""
    return not (is_intercepted() or _profiler_enabled())


def is_last_backward_pass() -> bool:
    """Within one: whether the graph is known not to be retained."""
    return is_unobserved() and not torch._C._autograd._get_current_graph_task_keep_graph()


def may_recompute() -> bool:
    """Whether hooks would get what autograd saves, as a checkpoint's do. Before 2.8, always."""
    return not _SHOWS_HOOKS or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _has_function_mode() -> bool:
    """Other than a default device. Tracing before dispatch always has one."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def has_own_storage(x: torch.Tensor) -> bool:
    """Fake tensors and subclasses that wrap others have none."""
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _fake_mode(x: torch.Tensor) -> torch._subclasses.FakeTensorMode | None:
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x.fake_mode if isinstance(x, FakeTensor) else None


def beside_fakes(inputs: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """If the first is fake, makes the real ones fit: in its mode and on its device."""
    first = next(iter(inputs.values()))
    mode = _fake_mode(first)
    if mode is None:
        return inputs

    def fit(x: torch.Tensor) -> torch.Tensor:
        if _fake_mode(x) is not None:
            return x
        if not mode.allow_non_fake_inputs:
            with mode:
                x = torch.ops.aten.lift_fresh_copy(x)  # as `torch.tensor` brings in its data
        return x if x.device == first.device else x.to(first.device)

    return {name: fit(x) for name, x in inputs.items()}
