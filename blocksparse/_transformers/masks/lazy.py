"""The tensor that a model gets for its mask, which carries a `Mask` to our attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from blocksparse._backends.torch import private
from blocksparse._transformers.masks import rules
from blocksparse._transformers.masks.mask import Mask, Offset, as_operand, padded, with_dense
from blocksparse._transformers.masks.rules import Rule


class Description:
    """Of one call of the mask function, which serves many layers."""

    def __init__(self, mask: Mask, arguments: dict[str, Any]) -> None:
        self.mask, self._arguments = mask, arguments

    def dense(self) -> Tensor:
        """What `eager` would get. Whoever asks may write into it, so it then replaces the rule."""
        dense = self.mask.dense
        if dense is None or dense.dtype == torch.bool:
            dense = masking_utils.eager_mask(**self._arguments)
        self.mask = with_dense(self.mask, dense)._replace(real=None)
        return dense

    def cast(self, dtype: torch.dtype) -> "Description":
        mask = self.mask
        if mask.dense is not None and mask.dense.is_floating_point():
            mask = mask._replace(dense=mask.dense.to(dtype))
        return Description(mask, {**self._arguments, "dtype": dtype})


class _Joined(Description):
    """Of a decoder's mask with its cross-attention's mask after it."""

    def __init__(self, own: Description, k_len: int, other: Description) -> None:
        self.mask = own.mask._replace(joined=(k_len, other.mask))
        self._parts, self._arguments = (own, k_len, other), {}

    def dense(self) -> Tensor:
        if self.mask.joined is not None:
            own, _, other = self._parts
            dense = torch.cat([own.dense(), other.dense()], 3)
            self.mask = Mask(rules.UNKNOWN, dense.shape[3], None, dense=dense)
        assert self.mask.dense is not None
        return self.mask.dense

    def cast(self, dtype: torch.dtype) -> Description:
        own, k_len, other = self._parts
        if self.mask.joined is None:
            return super().cast(dtype)
        return _Joined(own.cast(dtype), k_len, other.cast(dtype))


class _Rows(Description):
    """Of some of a mask's queries, as where the last layers compute only the last logits."""

    def __init__(self, whole: Description, q_len: int, rows: slice) -> None:
        mask, self._parts = whole.mask, (whole, q_len, rows)
        is_by_distance = mask.rule.is_exact and all(x is None for x in mask.rule[2:4])
        if is_by_distance and rows.step is None:
            self.mask = mask._replace(q_offset=mask.query_offset() + rows.indices(q_len)[0])
        else:
            self.mask = mask._replace(kept=(q_len, rows))

    def dense(self) -> Tensor:
        whole, _, rows = self._parts
        dense = whole.dense()[:, :, rows]
        if self.mask.kept is None:
            self.mask = with_dense(self.mask, dense)._replace(real=None)
        else:
            self.mask = Mask(rules.UNKNOWN, dense.shape[3], None, dense=dense)
        return dense

    def cast(self, dtype: torch.dtype) -> Description:
        whole, q_len, rows = self._parts
        return _Rows(whole.cast(dtype), q_len, rows)


def _rows(lazy: "LazyMask", index: Any) -> "LazyMask | None":
    """In place of `lazy[index]`, if that picks queries."""
    if not isinstance(index, tuple) or len(index) != 4:
        return None
    mask, rows, others = lazy.description.mask, index[2], (*index[:2], index[3])
    if not all(isinstance(x, slice) for x in index) or any(x != slice(None) for x in others):
        return None
    if mask.joined is not None or mask.kept is not None or mask.q_offset is None:
        return None
    description = _Rows(lazy.description, lazy.full_shape[2], rows)
    shape = torch.empty(()).expand(lazy.full_shape)[index].shape
    return LazyMask.of(description, shape, lazy.dtype, lazy.device)


def _joined(tensors: Any, dim: int = 0) -> "LazyMask | None":
    """In place of `torch.cat`, if that is what it makes."""
    if len(tensors) != 2 or dim not in (-1, 3) or not all(isinstance(x, LazyMask) for x in tensors):
        return None
    own, other = tensors
    if own.description.mask.rule.right != 0 or own.description.mask.joined is not None:
        return None
    description = _Joined(own.description, own.full_shape[3], other.description)
    shape = *own.full_shape[:3], own.full_shape[3] + other.full_shape[3]
    return LazyMask.of(description, shape, own.dtype, own.device)


_CASTS = frozenset({"to", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"})
_KEEPING = frozenset({"contiguous", "detach"})
_WITHOUT_VALUES = {
    *("shape", "ndim", "dim", "size", "__len__", "numel", "names"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "is_quantized"),
    *("device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_nested", "is_mkldnn"),
    *("stride", "storage_offset", "is_contiguous", "untyped_storage", "is_conj", "is_neg"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "is_inference"),
    *("_base", "_is_view", "_version"),
}


class LazyMask(Tensor):
    """Passes for the mask of `eager`, and becomes it if anything but our attention reads it.

    Only 4-D tensors get through `generate` with a static cache, and some models edit their masks.
    """

    description: Description
    full_shape: torch.Size

    @staticmethod
    def of(description: Description, shape: Any, dtype: torch.dtype, device: Any) -> "LazyMask":
        # NaN, so that whatever should get past `__torch_function__` shows.
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            # A fake tensor can have no subclass, and a real one no symbolic shape.
            with private.without_dispatch_modes(), private.without_overrides():
                blank = torch.full((1, 1, 1, 1), torch.nan, dtype=dtype, device=device)
                lazy = blank.as_subclass(LazyMask)
        else:
            blank = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
            lazy = blank.as_subclass(LazyMask)
        lazy.description, lazy.full_shape = description, torch.Size(shape)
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
        if name in ("shape", "size") and not torch.compiler.is_dynamo_compiling():
            shape, axes = args[0].full_shape, [*args[1:], *kwargs.values()]
            return shape[axes[0]] if axes else shape
        with private.without_subclass_overrides():
            if name in _WITHOUT_VALUES:
                return function(*args, **kwargs)
            if name in _CASTS and isinstance(lazy := args[0], LazyMask):
                empty = torch.empty(0, dtype=lazy.dtype, device=lazy.device)
                like = function(empty, *args[1:], **kwargs)
                if like.is_floating_point():
                    own = lazy.description
                    own = own if like.dtype == lazy.dtype else own.cast(like.dtype)
                    return cls.of(own, lazy.full_shape, like.dtype, like.device)
            described = None
            if name == "cat" and "out" not in kwargs:
                described = _joined(*args, **kwargs)
            elif name == "__getitem__" and isinstance(args[0], LazyMask):
                described = _rows(*args)
            if described is not None:
                return described
            args, kwargs = private.map_instances(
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
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    dense = None if rule.is_exact else masking_utils.sdpa_mask(**arguments, **always)
    mask = padded(Mask(rule, length, q_offset, kv_offset, dense=dense), attention_mask, kv_length)
    shape = batch_size, 1, q_length, kv_length
    return LazyMask.of(Description(mask, arguments), shape, dtype, device)


def of_call(
    given: Any, original: Any, q: Tensor, k_len: int, is_causal: bool, window: int | None
) -> Mask:
    """From what the attention function was given, and the mask that its module was given.

    `q` is [batch, q_len, heads, d]. The flags count only where the model has made no mask.
    """
    q_len = q.shape[1]
    length = max(q_len, k_len)
    if given is None:
        reach = None if window is None else window - 1
        rule = Rule(reach, 0 if is_causal else reach, has_causal_part=is_causal)
        return Mask(rule, length, length - q_len if is_causal else 0)
    if isinstance(given, LazyMask):
        mask = given.description.mask
        # Every read of a `LazyMask`'s own shape goes through `__torch_function__`.
        shape = given.shape if torch.compiler.is_dynamo_compiling() else given.full_shape
        if tuple(shape[2:]) == (q_len, k_len):
            return mask
        if mask.rule.hides_nothing and mask.real is None:  # `eager` would have got none
            return Mask(mask.rule, length, 0)
    dense = as_operand("attention_mask", given, q, k_len)
    if original is not None and tuple(original.shape[2:]) == (q_len, k_len):
        mask = original.description.mask
        if mask.joined is None and mask.kept is None:
            return with_dense(mask, dense)
    rule = Rule(is_exact=False, has_causal_part=is_causal)
    return Mask(rule, length, 0 if q_len == k_len else None, dense=dense, is_foreign=True)
