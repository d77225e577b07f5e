"""What is recording or transforming PyTorch's calls."""

from collections.abc import Mapping

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from blocksparse._backends.torch import private


def is_recording() -> bool:
    return (
        is_compiling()
        or torch.jit.is_tracing()
        or private.dispatch_modes() > 0
        or private.proxy_mode() is not None
    )


def any_active() -> bool:
    return is_recording() or private.in_transform()


def is_intercepted() -> bool:
    """By a tracer, a transform, a mode or a tangent, which could change what an operator does."""
    return bool(
        is_dynamo_compiling()
        or private.is_jit_tracing()
        or private.in_transform()
        or private.dispatch_modes()
        or (private.function_modes() and not private.modes_only_set_device())
        or private.in_forward_ad()
    )


def has_own_storage(x: torch.Tensor) -> bool:
    """Fake tensors and subclasses that wrap others have none."""
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def beside_fakes(inputs: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """If the first is fake, makes the real ones fit: in its mode and on its device."""
    first = next(iter(inputs.values()))
    mode = private.fake_mode(first)
    if mode is None:
        return inputs

    def fit(x: torch.Tensor) -> torch.Tensor:
        if private.fake_mode(x) is not None:
            return x
        if not mode.allow_non_fake_inputs:
            with mode:
                x = torch.ops.aten.lift_fresh_copy(x)  # as `torch.tensor` brings in its data
        return x if x.device == first.device else x.to(first.device)

    return {name: fit(x) for name, x in inputs.items()}
