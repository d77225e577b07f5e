"""A model's mask, described in memory that follows the length and not its square."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import masking_utils

from blocksparse._backends.torch import tracers
from blocksparse._transformers import rules
from blocksparse._transformers.rules import Rule

Offset: TypeAlias = int | Tensor


class Mask(NamedTuple):
    rule: Rule
    length: int  # no position lies past it
    # The positions of the first rows. None if they are not known.
    q_offset: Offset | None
    k_offset: Offset = 0
    real: Tensor | None = None  # [batch, k_len], unless all keys are
    padding: Offset = 0  # [batch]: before each sample's first real token
    bias: Tensor | None = None  # for what the rule does not say


def can_read(x: Tensor) -> bool:
    """Not under a tracer, nor while a CUDA graph is captured."""
    return not (tracers.any_active() or x.is_meta or masking_utils.is_tracing(x))


def _is_surely_true(flags: Tensor) -> bool:
    """On a GPU this waits, once for all layers, as the mask of `sdpa` does."""
    return can_read(flags) and bool(flags.all())


def _padded(mask: Mask, real: Tensor | None, k_len: int) -> Mask:
    """`real` has a flag for each position from 0 on. The keys past its end are not real."""
    if real is None:
        return mask
    real = real.bool()
    padding: Offset = 0 if _is_surely_true(real[:, :1]) else (real.cumsum(1) == 0).sum(1)
    whole = masking_utils.prepare_padding_mask(real, k_len, mask.k_offset)
    own = whole[:, mask.k_offset : mask.k_offset + k_len]
    return mask._replace(real=None if _is_surely_true(own) else own.clone(), padding=padding)


class Description:
    """Of one call of the mask function, which serves many layers."""

    def __init__(self, mask: Mask, arguments: dict[str, Any]) -> None:
        self.mask, self._arguments = mask, arguments

    def dense(self) -> Tensor:
        """What `eager` would get. Whoever asks may write into it, so it then replaces the rule."""
        bias = self.mask.bias
        bias = masking_utils.eager_mask(**self._arguments) if bias is None else bias
        self.mask = self.mask._replace(rule=rules.UNKNOWN, real=None, bias=bias)
        return bias


_KEEPING = frozenset({"contiguous", "detach"})
_WITHOUT_VALUES = frozenset(
    [
        "shape",
        "ndim",
        "dim",
        "size",
        "__len__",
        "numel",
        "dtype",
        "is_floating_point",
        "is_complex",
        "element_size",
        "device",
        "is_cpu",
        "is_cuda",
        "is_meta",
        "layout",
        "is_sparse",
        "is_nested",
        "is_quantized",
        "is_mkldnn",
        "stride",
        "storage_offset",
        "is_contiguous",
        "untyped_storage",
        "_base",
        "_is_view",
        "_version",
        "requires_grad",
        "grad",
        "grad_fn",
        "is_leaf",
        "names",
        "is_conj",
        "is_neg",
        "is_inference",
    ]
)


class LazyMask(Tensor):
    """Passes for the mask of `eager`, and becomes it if anything but our attention reads it.

    Only 4-D tensors get through `generate` with a static cache, and some models edit their masks.
    """

    description: Description

    @staticmethod
    def of(description: Description, shape: Any, dtype: torch.dtype, device: Any) -> "LazyMask":
        # NaN, so that whatever should get past `__torch_function__` shows.
        blank = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
        lazy = blank.as_subclass(LazyMask)
        lazy.description = description
        return lazy

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name in _KEEPING:
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            if name in _WITHOUT_VALUES:
                return function(*args, **kwargs)
            if name == "to" and isinstance(lazy := args[0], LazyMask):
                like = lazy.new_empty(0).to(*args[1:], **kwargs)
                if like.dtype == lazy.dtype:
                    return cls.of(lazy.description, lazy.shape, like.dtype, like.device)
            args, kwargs = torch.utils._pytree.tree_map_only(
                LazyMask, lambda x: x.description.dense().to(x.device), (args, kwargs)
            )
        return function(*args, **kwargs)


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Offset = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> LazyMask:
    """Has the signature of the functions in `AttentionMaskInterface`."""
    length = kv_offset + kv_length
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    else:
        length = max(length, q_offset + q_length)
    samples, queries, keys = (
        torch.arange(count, device=device) for count in (batch_size, q_length, kv_length)
    )
    rule = rules.UNKNOWN
    if not (use_vmap and torch.compiler.is_compiling()):  # where a symbol's misuse ends the graph
        positions = queries + q_offset, keys + kv_offset
        rule = rules.read(mask_function, samples, *positions, is_library=not use_vmap)
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "dtype": dtype,
        "use_vmap": use_vmap,
        "device": device,
    }
    bias = None if rule.is_exact else masking_utils.eager_mask(**arguments)
    mask = _padded(Mask(rule, length, q_offset, kv_offset, bias=bias), attention_mask, kv_length)
    shape = batch_size, 1, q_length, kv_length
    return LazyMask.of(Description(mask, arguments), shape, dtype, device)


def as_bias(name: str, x: Any, q: Tensor, k_len: int) -> Tensor:
    """From what `eager` would add to the scores, or from a bool mask."""
    if not isinstance(x, Tensor) or x.ndim not in (3, 4):
        got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be a tensor [batch, heads, q_len, k_len], got {got}")
    if x.dtype == torch.bool:
        x = torch.where(x, 0.0, -torch.inf)
    elif x.is_floating_point() and x.dtype != q.dtype:
        x = x.float()
    x = (x if x.ndim == 4 else x[None]).to(q.device)
    return x.expand(-1, -1, -1, k_len) if x.shape[3] == 1 else x


def of_call(given: Any, q: Tensor, k_len: int, is_causal: bool, window: int | None) -> Mask:
    """`q` is [batch, q_len, heads, d]. The flags count only where the model has made no mask."""
    q_len = q.shape[1]
    if isinstance(given, LazyMask) and tuple(given.shape[2:]) == (q_len, k_len):
        return given.description.mask
    length = max(q_len, k_len)
    if given is not None:
        bias = as_bias("attention_mask", given, q, k_len)
        return Mask(rules.UNKNOWN, length, 0 if q_len == k_len else None, bias=bias)
    reach = None if window is None else window - 1
    return Mask(Rule(reach, 0 if is_causal else reach), length, length - q_len if is_causal else 0)
