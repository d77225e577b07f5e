"""All of PyTorch's private and experimental interfaces that we use, and what differs by version."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

from blocksparse._hooks import after_import

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These are on the path of every eager call, where a wrapper would show in the time.
dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are active
function_modes = torch._C._len_torch_function_stack  # likewise
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # takes (shape, strides, dtype)
in_transform = torch._C._are_functorch_transforms_active  # one of `torch.func`'s
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
is_profiling = torch.autograd._profiler_enabled

never_compiled = torch._disable_dynamo  # unlike `compiler.disable`, it imports the compiler late
proxy_mode = proxy_tensor.get_proxy_mode  # that of `make_fx`, or None

# For the masks and modules of a Hugging Face model.
assert_on_device = torch._assert_async
map_instances = _pytree.tree_map_only
without_dispatch_modes = _python_dispatch._disable_current_modes
without_overrides = torch._C.DisableTorchFunction
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass

_TRACES_WHAT_IS_KNOWN = torch.__version__ >= "2.8"
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def when_compiler_loads(mark: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    """Puts off a decorator of `torch.compiler` that marks a function in place.

    Each imports the compiler, which takes most of a second, and which an eager call does not need.
    """

    def decorate(function: _Function) -> _Function:
        after_import("torch._dynamo", lambda _: mark(function), "blocksparse may not compile")
        return function

    return decorate


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Goes on with an operator's call, from its kernel for autograd, which was given `keys`."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def may_hook_saved_tensors() -> bool:
    """As a checkpoint does. Older versions cannot say that nothing does."""
    return _top_hooks is None or _top_hooks(True) is not None


def in_functionalize() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(x.key() == torch._C._functorch.TransformType.Functionalize for x in levels)


def modes_only_set_device() -> bool:
    """Of the function modes. Tracing before dispatch always has another one."""
    modes = torch.overrides._get_current_function_mode_stack()
    return all(type(mode) is DeviceContext for mode in modes)


def fake_mode(x: torch.Tensor) -> Any:
    """That of a fake tensor, which transforms may have wrapped. None for any other tensor."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x.fake_mode if isinstance(x, FakeTensor) else None


def jagged_axis(x: torch.Tensor) -> int:
    return x._ragged_idx


def jagged_like(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """With the sequences of `x`, and what it knows of their lengths without asking the device."""
    return torch.nested.nested_tensor_from_jagged(
        values, x.offsets(), min_seqlen=x._maybe_min_seqlen, max_seqlen=x._maybe_max_seqlen
    )


def holds_for_all_sizes(condition: Any) -> bool:
    """Unlike `is_known_true`, also eagerly."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports SymPy

    return statically_known_true(condition)


def is_known_true(condition: Any) -> bool:
    """While `torch.compile` traces: whether it holds for all sizes. It puts no guard on them."""
    return _TRACES_WHAT_IS_KNOWN and holds_for_all_sizes(condition)


def unhook(module: torch.nn.Module, hook: Any) -> None:
    """By the function, since a copy of a model has its hooks but not their handles."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, x in hooks.items() if x is hook]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )
