"""The stand-in for `torch.nn.functional.scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blocksparse._backends.torch import private
from blocksparse._backends.torch.backend import PyTorch
from blocksparse._backends.torch.calls import CPU
from blocksparse._backends.torch.eager import (
    backend_for,
    heads_first_backend_for,
    takes_heads_first,
)
from blocksparse._checks import finite_number
from blocksparse._fused.attention import attention_for
from blocksparse._layout import Layout
from blocksparse._stand_ins import shared, torch_axes

# Its warnings are about the op's own axes, on which many small windows may count as heads.
_attention = attention_for(__name__, backend_for, warns=False)
_attention_with_heads_first = attention_for(__name__, heads_first_backend_for, warns=False)
_is_known_below = PyTorch(CPU).is_known_below  # the same on any device, and quicker to find
_Options = dict[str, Any]


def _first_position(bias: Any, q_len: int, k_len: int) -> int:
    """Of the queries, under a `CausalBias`."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if bias.seq_len_q != q_len or bias.seq_len_kv != k_len:
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"got {q_len} and {k_len}"
        )
    return k_len - q_len


def _attend(
    attention: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    layout: Layout | None,
    options: _Options,
) -> Tensor:
    """With the axes that `attention` takes."""
    if "dropout" in options:
        seed = torch.randint(2**62, (2,), device=q.device)
        options = {**options, "seed": backend_for(q).agreed_seed(seed)}
    if mask is not None and mask.dtype == torch.bool:
        options = {**options, **shared.mask_option(torch, mask, layout, q.shape[0])}
    elif mask is not None:
        options = {**options, "bias": mask}
    return attention(q, k, v, layout, **options)


def _with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: Layout | None, options: _Options
) -> Tensor:
    if takes_heads_first(q):
        return _attend(_attention_with_heads_first, q, k, v, mask, layout, options)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return _attend(_attention, q, k, v, mask, layout, options).transpose(1, 2)


def _gains_by_samples(heads: int, q_len: int) -> bool:
    """With one head or one query the result is contiguous anyway. The op refuses to have no head.

    A traced length may depend on data, and then cannot be compared.
    """
    return heads == 0 or (heads > 1 and not _is_known_below(q_len, 2))


def _may_be_samples(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: Layout | None
) -> bool:
    """Whether nothing tells the heads apart, and they lie one after the other."""
    return (
        (layout is None or layout.shape[0] == 1)
        and (mask is None or (mask.shape[0] == 1 and mask.shape[1] == 1))
        and torch_axes.are_contiguous(q, k, v)
    )


def _with_heads_as_samples(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: Layout | None, options: _Options
) -> Tensor:
    """The result is then contiguous without a copy."""
    batch, heads, q_len, _ = q.shape
    q, k, v = [x.view(batch * heads, x.shape[2], 1, x.shape[3]) for x in (q, k, v)]
    return _attend(_attention, q, k, v, mask, layout, options).view(batch, heads, q_len, v.shape[3])


def _with_any_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: Layout | None, options: _Options
) -> Tensor:
    """All four have the same number of axes, and those of `q`, `k` and `v` are broadcast."""
    if q.dim() == 4:
        return _with_four_axes(q, k, v, mask, layout, options)
    leading = q.shape[:-2]
    folding = torch_axes.folding_for(leading, mask)
    if layout is not None and layout.shape[0] > 1 and len(folding.heads) > 1 and q.shape[0] > 0:
        # The layout's heads must stay the op's, so the first axis is a loop.
        assert mask is not None
        masks = mask.expand(q.shape[0], *mask.shape[1:])
        parts = [(q[n], k[n], v[n], masks[n]) for n in range(q.shape[0])]
        return torch.stack([_with_any_axes(*part, layout, options) for part in parts])
    mask = None if mask is None else folding.fold(mask)
    out = _with_four_axes(folding.fold(q), folding.fold(k), folding.fold(v), mask, layout, options)
    return folding.unfold(out, leading)


def _divides(key_heads: int, heads: int) -> bool:
    return key_heads != 0 and heads % key_heads == 0


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    enable_gqa: bool,
    layout: Layout | None,
    options: _Options,
) -> Tensor:
    q, k, v = query, key, value
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    is_usual = (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (q_shape[1] == k_shape[1] or (enable_gqa and _divides(k_shape[1], q_shape[1])))
    )
    if not is_usual:
        q, k, v = torch_axes.broadcast(q, k, v, enable_gqa)
    q_len, k_len, first = q_shape[-2], k_shape[-2], 0

    is_causal_bias = hasattr(mask, "seq_len_kv")  # the class's module would import the compiler
    if is_causal_bias:
        first, mask = _first_position(mask, q_len, k_len), None
        options["causal"] = True
    shared.check_layout(layout, q_len, k_len, is_causal_bias)
    if options["causal"] and q_len != k_len:
        options["q_offset"] = first
        if first < 0:  # which makes padding of the queries before the first key
            options["k_offset"] = 0

    query_mask = None
    if mask is not None:
        if not isinstance(mask, Tensor) or not (
            mask.dtype == torch.bool or mask.is_floating_point()
        ):
            got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"attn_mask must be a tensor of bools or floats, got {got}")
        torch_axes.check_mask(mask, q, k)
        mask = torch_axes.with_axes(torch_axes.without_repeats(mask), q.dim())
        if mask.shape[-1] != k_len:
            query_mask, mask = mask if mask.dtype == torch.bool else mask.float(), None

    if not is_usual:
        out = _with_any_axes(q, k, v, mask, layout, options)
    elif (
        q_shape[1] == k_shape[1]
        and _gains_by_samples(q_shape[1], q_len)
        and _may_be_samples(q, k, v, mask, layout)
    ):
        out = _with_heads_as_samples(q, k, v, mask, layout, options)
    else:
        out = _with_four_axes(q, k, v, mask, layout, options)
    if query_mask is not None:
        is_bool = query_mask.dtype == torch.bool
        out = shared.under_query_mask(torch, out, query_mask, is_bool).to(out.dtype)
    if not is_usual:
        out = out.reshape(out.shape[-max(len(q_shape), len(k_shape), len(v_shape)) :])
    # Callers `view` the result. Like PyTorch's, it has a token's heads side by side only if the
    # query has four axes and lies so too.
    if len(q_shape) != 4 or query.is_contiguous() or query.stride(1) >= query.stride(2):
        return out.contiguous()
    return out


def _jagged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    enable_gqa: bool,
    layout: Layout | None,
    options: _Options,
) -> Tensor:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.layout != torch.jagged:
            raise TypeError(
                f"query, key and value must all have layout=torch.jagged if one is nested, but "
                f"{name} has {x.layout}"
            )
        if x.lengths() is not None:
            raise ValueError(f"{name} is a jagged tensor with gaps; its sequences must be adjacent")
        if x.dim() != query.dim() or private.jagged_axis(x) != private.jagged_axis(query):
            raise ValueError(f"{name} must have as many axes as query, and the same jagged one")
    if mask is not None:
        raise ValueError("attn_mask cannot be given with jagged tensors; is_causal and layout can")
    axis, axes = private.jagged_axis(query), query.dim()
    if axis == 1 and axes > 3:  # the sequences are one more leading axis
        out = _dense(
            query.values(), key.values(), value.values(), None, enable_gqa, layout, options
        )
        return private.jagged_like(out, query)
    if axis != axes - 2 or axes > 4:
        raise ValueError(f"a jagged query must be [batch, heads, length, size], got {query.shape}")
    options["cu_seqlens"], options["q_offset"] = (query.offsets(), key.offsets()), 0
    q, k, v = torch_axes.broadcast(query.values(), key.values(), value.values(), enable_gqa)
    out = _with_four_axes(q, k, v, None, layout, options)[0]
    if axes == 3:
        return private.jagged_like(out[0], query)
    return private.jagged_like(out.transpose(0, 1), query).transpose(1, 2)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    layout: Layout | None = None,
    tolerance: float = 0.0,
) -> Tensor:
    """A replacement for PyTorch's `scaled_dot_product_attention` that skips fully masked blocks.

    Args:
        query: `[..., heads, q_len, d]`. The leading axes of `query`, `key` and `value` broadcast.
            All three may also be jagged nested tensors.
        key: `[..., heads, k_len, d]`.
        value: `[..., heads, k_len, dv]`.
        attn_mask: a `CausalBias`, or a tensor that broadcasts to `[..., heads, q_len, k_len]`. A
            bool mask is true where a key is visible, and a float mask is added to the scores. Only
            False and `-inf` skip work.
        dropout_p: the dropout rate. The seed comes from the device's default generator.
        is_causal: whether to mask the keys after each query, aligned to the top left.
        scale: the factor on the scores; `d ** -0.5` by default.
        enable_gqa: allows grouped-query attention, where `key` and `value` have fewer heads. Their
            number must divide the number of query heads.
        layout: a `Layout` that applies on top of the mask.
        tolerance: each query may skip keys that together hold at most this share of its softmax
            weight. Forward only.

    Returns:
        `[..., heads, q_len, dv]`, with 0 for a fully masked query.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join([type(x).__name__ for x in (query, key, value)])
        raise TypeError(f"query, key and value must be PyTorch's tensors, got {kinds}")
    options: _Options = {"causal": is_causal, "scale": scale, "tolerance": tolerance}
    if dropout_p != 0:
        if not 0 <= finite_number("dropout_p", dropout_p) <= 1:
            raise ValueError(f"dropout_p must lie between 0 and 1, got {dropout_p}")
        if dropout_p < 1:  # the op refuses to drop everything
            options["dropout"] = dropout_p
    attend = _jagged if query.is_nested or key.is_nested or value.is_nested else _dense
    out = attend(query, key, value, attn_mask, enable_gqa, layout, options)
    return out * 0 if dropout_p == 1 else out


scaled_dot_product_attention.__module__ = "blocksparse.torch"  # where a pickle will look for it
