from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# A tensor: NumPy's name for its type, its shape (-1 where unknown), its address, and then its
# strides in elements, unless it is contiguous.
_View = tuple[str, Sequence[int], int] | tuple[str, Sequence[int], int, Sequence[int]]
_Attributes = Mapping[str, float | str]

FORMAT_VERSION: int

# The name and rank of each input, and whether it is optional.
_Operand = tuple[str, str, list[str], bool, bool]

# The fields of `_backends.ops.Op`.
def describe_ops() -> list[
    tuple[str, list[_Operand], list[_Operand], list[str], dict[str, dict[str, str]]]
]: ...
def infer(
    op: str, inputs: Mapping[str, _View], attributes: _Attributes, labels: Mapping[str, str]
) -> list[tuple[str, list[int]]]: ...
def run_cpu(
    op: str,
    inputs: Mapping[str, _View],
    attributes: _Attributes,
    outputs: Sequence[_View],
    threads: int,
    isa: str | None,
) -> None: ...
def run_cuda(
    op: str,
    inputs: Mapping[str, _View],
    attributes: _Attributes,
    outputs: Sequence[_View],
    device: int,
    stream: int,
    allow_tf32: bool,
    allocate: Callable[[int], int],
) -> None: ...

# For PyTorch's tensors and devices, as src/ops/torch_runner.h describes them.
def are_plain(inputs: Iterable[Any], device: Any, may_require_grad: bool, /) -> bool: ...

class TorchRunner:
    def __init__(
        self,
        op: str,
        shared_inputs: Mapping[str, Any],
        shared_attributes: _Attributes,
        labels: Mapping[str, str],
        empty: Callable[[Any, Any, Any], Any],
        has_heads_first: bool,
        /,
    ) -> None: ...
    def on_cpu(
        self, inputs: Mapping[str, Any], attributes: _Attributes, wanted: int, threads: int, /
    ) -> list[Any]: ...
    def on_cuda(
        self,
        inputs: Mapping[str, Any],
        attributes: _Attributes,
        device: int,
        stream: int,
        allow_tf32: bool,
        /,
    ) -> list[Any]: ...

def check_side(
    rows: int,
    limit: int,
    offsets: list[int],
    bounds: list[int],
    has_keys: bool,
    has_layout: bool,
    allows_negative_offsets: bool,
) -> None: ...
def check_pages(
    lengths: list[int], limit: int, has_layout: bool, table: Any, count: int, size: int
) -> None: ...

# Why the CUDA kernels cannot run; empty if they can.
def cuda_obstacle() -> str: ...
def allow_hopper_kernels(allowed: bool) -> None: ...
def hopper_launches() -> int: ...

# How many keys `tolerance` has left out so far, counted for each query and head. It counts the
# calls of PyTorch and NumPy: TensorFlow and JAX have their own copies of the kernels.
def keys_left_out() -> int: ...

# Whether the CPU must stand in for this GPU. The first time in a process that it must, it warns.
def falls_back(device: int) -> bool: ...
def instruction_sets() -> list[str]: ...
def default_instruction_set() -> str: ...
