"""The attention function that a model calls: which keys each query gets, and by which options."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blocksparse._fused.selection import Selection
from blocksparse._transformers import chosen, documents, keywords, layouts, masks
from blocksparse._transformers.layouts import DENSE_BLOCK_SIZE, LayerPattern
from blocksparse._transformers.masks import Mask
from blocksparse._transformers.options import Options, is_zero, offsets, part_of
from blocksparse.torch import attention

# A dense layout takes memory by the square of its length, which a step of decoding need not pay.
_LONGEST_DENSE_LAYOUT_OF_A_STEP = 2**15


def _is_cross_attention(module: Any, mask: Mask, q_len: int, k_len: int) -> bool:
    """Models say so in several ways, and some only by their lengths."""
    if mask.rule.right == 0:
        return False
    if getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__:
        return True
    if getattr(module, "is_causal", False):
        return False
    if getattr(module, "is_decoder", False):
        return True
    if q_len == k_len:
        # One class may serve both kinds, and then only its `forward` knows.
        caller = {} if torch.compiler.is_compiling() else sys._getframe(2).f_locals
        return caller.get("is_cross_attention") is True
    # A static cache has more keys than queries too, but a mask with a rule of its own.
    return mask.q_offset is None or (is_zero(mask.q_offset) and mask.rule.is_exact)


def _as_the_model_says(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> Tensor:
    left, right, segments, ids, _ = mask.rule
    if ids is not None:
        of_queries, of_keys = (0, 0) if segments is None else segments
        options = {**options, "segment_ids": (ids * 2**32 + of_queries, ids * 2**32 + of_keys)}
    is_dense = left is None and right in (None, 0)
    if is_dense and right is None:
        placed, lengths = {"q_offset": 0}, (q.shape[1], k.shape[1])
    else:
        placed, lengths = offsets(mask, q, k, False), (mask.length, mask.length)
    if is_dense and q.shape[1] <= DENSE_BLOCK_SIZE and lengths[0] > _LONGEST_DENSE_LAYOUT_OF_A_STEP:
        every = torch.arange(-(-mask.length // DENSE_BLOCK_SIZE), device=q.device).int()
        selection = Selection(every.view(1, 1, 1, -1), DENSE_BLOCK_SIZE, causal=True)
        return attention(q, k, v, selection, **placed, **options)
    return attention(q, k, v, layouts.of_model(left, right, *lengths), **placed, **options)


def _under_pattern(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: Options,
    pattern: LayerPattern,
    origin: documents.Origin,
) -> Tensor:
    ids, is_square = mask.rule.documents, q.shape[1] == k.shape[1]
    layout = pattern.layout(mask.rule.left, mask.rule.right, mask.length, not is_square)
    if ids is None and mask.bias is not None and is_square and is_zero(mask.q_offset):
        ids = documents.from_bias(mask.bias).expand(q.shape[0], -1)
    if ids is None:
        return attention(q, k, v, layout, **offsets(mask, q, k, True), **options)
    outs = [
        attention(
            *(x[sample : sample + 1] for x in (q, k, v)),
            layout,
            cu_seqlens=bounds,
            **part_of(options, sample, slice(None)),
        )
        for sample, bounds in enumerate(documents.bounds_of(ids, origin))
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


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
        keywords.refuse_unknown(others, getattr(module, "config", None))
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if q.shape[0] != k.shape[0] and q.shape[0] == 1:  # learned queries
            q = q.expand(k.shape[0], -1, -1, -1)
        q_len, k_len = q.shape[1], k.shape[1]
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = masks.of_call(attention_mask, q, k_len, is_causal, sliding_window)
        found = mask.rule.documents
        if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
            ids = documents.from_bounds(cu_seq_lens_q, cu_seq_lens_k, q, k)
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
            bias = masks.as_bias("attention_mask", mask.bias, q, k_len)
            options["bias"] = bias if position_bias is None else bias + options["bias"]
        if dropout and module.training:
            options["dropout"] = dropout
            options["seed"] = torch.randint(2**62, (2,), device=q.device)

        pattern = LayerPattern(source, getattr(module, "layer_idx", None), block_size)
        if not _is_cross_attention(module, mask, q_len, k_len):
            if pattern.exists:
                marks = attention_mask if found is None and cu_seq_lens_q is None else found
                origin = documents.Origin(module, marks, cu_seq_lens_q)
                return _under_pattern(q, k, v, mask, options, pattern, origin), None
            if count is not None and chosen.applies(mask, q_len, block_size):
                choice = chosen.Choice(block_size, count, mask.rule.right == 0, module.training)
                return chosen.attend(q, k, v, mask, options, choice), None
        return _as_the_model_says(q, k, v, mask, options), None

    return blocksparse_attention
