"""What PyTorch supplies.

`torch.compile` traces this file and all that calls it. Before PyTorch 2.10 it cannot trace
`isinstance(x, A | B)`, so such code passes a tuple of types.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from blocksparse._backends.interface import Backend, Tables
from blocksparse._backends.torch import calls, constants, operators, private, tracers
from blocksparse._layout import Layout


def _uploaded(x: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Without waiting for the GPU. That reads a copy, since the caller may change `x` meanwhile."""
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "while a CUDA graph is captured, each option must be a number or a tensor on the GPU"
        )
    own = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return (own if private.in_transform() else own.pin_memory()).to(device, non_blocking=True)


def _in_pytorchs_form(value: Any) -> np.ndarray:
    """PyTorch takes no negative strides, no other byte order, and only one name for uint64."""
    kind, size = value.dtype.kind, value.dtype.itemsize
    array = np.asarray(value, order="C")
    return (
        array.astype(f"{kind}{size}", copy=False).view(f"{kind}{size}") if kind in "iuf" else array
    )


class PyTorch(Backend):
    math = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def convert(self, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        # A number is filled in on the device, since a copy from the host would wait for it.
        if isinstance(value, (int, torch.SymInt, np.signedinteger)):
            return torch.full((), value, dtype=torch.int64, device=self._device)
        if isinstance(value, (float, torch.SymFloat)):
            if torch.compiler.is_compiling():  # `full` would compile again for each value
                return torch.ones((), dtype=torch.float32, device=self._device) * value
            return torch.full((), value, dtype=torch.float32, device=self._device)
        if isinstance(value, (np.ndarray, np.unsignedinteger)):
            if torch.compiler.is_dynamo_compiling():  # to which it is a tensor already
                return torch.as_tensor(value, device=self._device)
            value = _in_pytorchs_form(value)
        device = self._device if tracers.is_recording() else calls.CPU  # `cast` moves it
        x = torch.tensor(value, device=device)
        if x.is_floating_point() and x.element_size() < 4:  # the default type may have rounded it
            return torch.tensor(value, dtype=torch.float32, device=device)
        return x

    def cast(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        if x.is_cpu and self._device.type == "cuda" and not tracers.is_recording():
            return _uploaded(x, getattr(torch, dtype), self._device)
        return x.to(self._device, getattr(torch, dtype))

    def constant(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    def readable(self, x: torch.Tensor) -> np.ndarray | None:
        if tracers.any_active() or x.device.type != "cpu" or not tracers.has_own_storage(x):
            return None
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def known_integers(self, value: Any) -> int | np.ndarray | None:
        if torch.compiler.is_dynamo_compiling():  # which would trace NumPy too
            return value if isinstance(value, int) else None
        if isinstance(value, torch.Tensor) and self._device.type != "cpu":
            value = self.readable(value)
        return super().known_integers(value)

    def can_warn(self) -> bool:
        """A warning would break the graph, and its conditions would pin the lengths."""
        return not torch.compiler.is_compiling()

    def derived(self, layout: Layout, make: Callable[[Layout], Any]) -> Any:
        return constants.derived(layout._key, make)

    def is_known_below(self, size: Any, limit: int) -> bool:
        if not torch.compiler.is_dynamo_compiling():  # to which a symbolic size looks like an int
            return super().is_known_below(size, limit)
        return private.is_known_true(size < limit)

    def type_name(self, x: torch.Tensor) -> str:
        return calls.type_name(x)

    def floats(self, name: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
        x = super().floats(name, value)
        kind = self._device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
        return x

    def bias(self, name: str, value: Any) -> torch.Tensor:
        x = super().bias(name, value)
        return x if x.dtype == torch.float32 else self.floats(name, x)  # autocast, along with q

    def real(self, name: str, value: Any) -> torch.Tensor:
        # The compiler takes NumPy's numbers for arrays, whose values it cannot check.
        if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
            value = torch.as_tensor(value)
        return super().real(name, value)

    def unsigned_ids(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.int32:
            x = self.cast(x, "int64").clamp(-1, 2**31 - 1)
        return self.cast(x, "int32")

    def signed_ids(self, x: torch.Tensor) -> torch.Tensor:
        return x  # here, an op's uint32 is int32 all along

    def agreed_seed(self, seed: torch.Tensor) -> torch.Tensor:
        """One for all the processes that share a call, from the one that each has drawn."""
        return seed

    def run(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        if not torch.compiler.is_dynamo_compiling():
            inputs = tracers.beside_fakes(inputs)
        return operators.call(op, inputs, attributes, labels)

    def tables(self, layout: Layout, tables: Tables) -> dict[str, torch.Tensor]:
        names = constants.table_names(layout._key, tables).split()
        tensors = constants.table_tensors(layout._key, tables, self._device)
        return dict(zip(names, tensors, strict=True))
