"""The attention function that a model calls: which keys each query gets, and by which options."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blocksparse._fused.selection import Selection
from blocksparse._fused.top_blocks import top_blocks
from blocksparse._transformers import documents, keywords, layouts, masks
from blocksparse._transformers.layouts import DENSE_BLOCK_SIZE, LayerPattern
from blocksparse._transformers.masks import Mask
from blocksparse.torch import attention

Options = dict[str, Any]
# A dense layout takes memory by the square of its length, which a step of decoding need not pay.
_LONGEST_DENSE_LAYOUT_OF_A_STEP = 2**15


def _is_zero(offset: Any) -> bool:
    return isinstance(offset, int) and offset == 0


def _is_cross_attention(module: Any, mask: Mask, q_len: int, k_len: int) -> bool:
    """Models say so in several ways, and some only by their lengths."""
    if mask.rule.right == 0:
        return False
    if getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__:
        return True
    if getattr(module, "is_causal", False):
        return False
    has_no_past = mask.q_offset is None or _is_zero(mask.q_offset)
    return getattr(module, "is_decoder", False) or (q_len != k_len and has_no_past)


def _offsets(mask: Mask, q: Tensor, k: Tensor, from_first_real: bool) -> Options:
    """Those that are needed: with any, the op takes no reordered passes."""
    q_offset, k_offset = mask.q_offset, mask.k_offset
    if q_offset is None:
        raise ValueError(
            "a dense attention mask does not say where the queries lie in the cache, which the "
            "pattern needs. Pass a mask [batch, length], or no cache."
        )
    if from_first_real and not _is_zero(mask.padding):
        q_offset, k_offset = q_offset - mask.padding, k_offset - mask.padding
    if not _is_zero(k_offset):
        return {"q_offset": q_offset, "k_offset": k_offset}
    return {} if _is_zero(q_offset) and q.shape[1] == k.shape[1] else {"q_offset": q_offset}


def _part(options: Options, sample: int, rows: slice) -> Options:
    """For some rows of one sample, both as queries and as keys."""

    def of_sample(x: Tensor) -> Tensor:
        return x if x.shape[0] == 1 else x[sample : sample + 1]

    part = dict(options)
    if "key_mask" in options:
        part["key_mask"] = of_sample(options["key_mask"])[:, rows]
    if "segment_ids" in options:
        part["segment_ids"] = tuple(of_sample(x)[:, rows] for x in options["segment_ids"])
    if "bias" in options:
        bias = of_sample(options["bias"])[..., rows]
        part["bias"] = bias if bias.shape[2] == 1 else bias[:, :, rows]
    if "seed" in options:  # or all parts would drop the same weights
        part["seed"] = torch.randint_like(options["seed"], 2**62)
    return part


def _as_the_model_says(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> Tensor:
    left, right, segments, ids, _ = mask.rule
    if ids is not None:
        of_queries, of_keys = (0, 0) if segments is None else segments
        options = {**options, "segment_ids": (ids * 2**32 + of_queries, ids * 2**32 + of_keys)}
    is_dense = left is None and right in (None, 0)
    if is_dense and right is None:
        placed, lengths = {"q_offset": 0}, (q.shape[1], k.shape[1])
    else:
        placed, lengths = _offsets(mask, q, k, False), (mask.length, mask.length)
    if is_dense and q.shape[1] <= DENSE_BLOCK_SIZE and lengths[0] > _LONGEST_DENSE_LAYOUT_OF_A_STEP:
        every = torch.arange(-(-mask.length // DENSE_BLOCK_SIZE), device=q.device).int()
        selection = Selection(every.view(1, 1, 1, -1), DENSE_BLOCK_SIZE, causal=True)
        return attention(q, k, v, selection, **placed, **options)
    return attention(q, k, v, layouts.of_model(left, right, *lengths), **placed, **options)


def _under_pattern(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options, pattern: LayerPattern
) -> Tensor:
    ids, is_square = mask.rule.documents, q.shape[1] == k.shape[1]
    layout = pattern.layout(mask.rule.left, mask.rule.right, mask.length, not is_square)
    if ids is None and mask.bias is not None and is_square and _is_zero(mask.q_offset):
        ids = documents.from_bias(mask.bias).expand(q.shape[0], -1)
    if ids is None:
        return attention(q, k, v, layout, **_offsets(mask, q, k, True), **options)
    outs = [
        attention(
            *(x[sample : sample + 1] for x in (q, k, v)),
            layout,
            cu_seqlens=documents.bounds_of(ids[sample]),
            **_part(options, sample, slice(None)),
        )
        for sample in range(q.shape[0])
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _in_top_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options, choice: Options
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, placed: Options) -> Tensor:
        causal, real = mask.rule.right == 0, options.get("key_mask")
        chosen = top_blocks(q, k, causal=causal, key_mask=real, **choice, **placed)
        return attention(q, k, v, chosen, **placed, **options)

    if mask.rule.documents is None:
        return attend(q, k, v, options, _offsets(mask, q, k, True))
    # A document must not spend its blocks on the others.
    outs = []
    for sample, ids in enumerate(mask.rule.documents):
        for first, end in itertools.pairwise(documents.bounds_of(ids).unique().tolist()):
            own_q, own_k, own_v = (x[sample : sample + 1, first:end] for x in (q, k, v))
            outs.append(attend(own_q, own_k, own_v, _part(options, sample, slice(first, end)), {}))
    return torch.cat(outs, 1).view(*q.shape[:3], -1)


def _takes_top_blocks(mask: Mask) -> bool:
    """Not where the model's own window or chunks hide something: the choice cannot see those."""
    left, right, segments, _, is_exact = mask.rule
    if not is_exact:
        if not torch.compiler.is_compiling():
            warnings.warn(
                "top_blocks cannot choose under a mask that blocksparse does not recognise, so "
                "this call attends to all that the mask allows",
                stacklevel=2,
            )
        return False
    reaches_all = [x is None or x >= mask.length - 1 for x in (left, right)]
    return (
        reaches_all[0] and (reaches_all[1] or right == 0) and (segments is None or left is not None)
    )


def attention_function(source: int, block_size: int, count: int | None) -> Callable[..., Any]:
    """For `AttentionInterface`. `source` numbers the pattern, and `count` is `top_blocks`."""

    def blocksparse_attention(
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        *,
        is_causal: bool | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        keywords.refuse_unknown(others)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if q.shape[0] != k.shape[0] and q.shape[0] == 1:  # learned queries
            q = q.expand(k.shape[0], -1, -1, -1)
        q_len, k_len = q.shape[1], k.shape[1]
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = masks.of_call(attention_mask, q, k_len, is_causal, sliding_window)
        is_cross = _is_cross_attention(module, mask, q_len, k_len)
        if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
            ids, found = (
                documents.from_bounds(cu_seq_lens_q, cu_seq_lens_k, q, k),
                mask.rule.documents,
            )
            ids = ids if found is None else documents.within_both(ids, found)
            mask = mask._replace(rule=mask.rule._replace(documents=ids))

        options: Options = {"scale": scaling, "softcap": softcap, "sink_logits": s_aux}
        if mask.real is not None:
            options["key_mask"] = mask.real.expand(q.shape[0], -1)
        if mask.rule.segments is not None:
            options["segment_ids"] = mask.rule.segments
        if position_bias is not None:
            options["bias"] = masks.as_bias("position_bias", position_bias, q, k_len)
        if mask.bias is not None:
            bias = mask.bias if position_bias is None else mask.bias + options["bias"]
            options["bias"] = masks.as_bias("attention_mask", bias, q, k_len)
        if dropout and module.training:
            options["dropout"] = dropout
            options["seed"] = torch.randint(2**62, (2,), device=q.device)

        pattern = LayerPattern(source, getattr(module, "layer_idx", None), block_size)
        if not is_cross and pattern.exists:
            return _under_pattern(q, k, v, mask, options, pattern), None
        # Up to a block of queries are a step of decoding, or a prompt with nothing to leave out.
        if not is_cross and count is not None and q_len > block_size and _takes_top_blocks(mask):
            choice = {"block_size": block_size, "count": count, "per_query": module.training}
            return _in_top_blocks(q, k, v, mask, options, choice), None
        return _as_the_model_says(q, k, v, mask, options), None

    return blocksparse_attention
