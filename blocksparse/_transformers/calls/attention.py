"""The attention function that a model calls: which keys each query gets, and by which options."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blocksparse._fused.merge import merge
from blocksparse._transformers import layouts, scope, settings, survey
from blocksparse._transformers.calls import chosen, indexed, keywords, spans, texts
from blocksparse._transformers.calls.call import Call, Options, Results
from blocksparse._transformers.layouts import LayerPattern
from blocksparse._transformers.masks import documents, lazy
from blocksparse._transformers.masks.documents import Origin
from blocksparse._transformers.masks.mask import Mask, as_operand, is_visible, is_zero


def _role(place: survey.Place, mask: Mask, has_as_many_keys: bool, has_cache: bool) -> str:
    if mask.rule.has_causal_part:
        return survey.CAUSAL
    if place.is_cross:
        return survey.CROSS
    if place.is_causal and not mask.rule.is_exact:
        return survey.CAUSAL
    has_offset = mask.q_offset is not None and not is_zero(mask.q_offset)
    return survey.TWO_WAY if has_as_many_keys or has_cache or has_offset else survey.UNALIGNED


def _as_the_model_says(call: Call, origin: Origin) -> Results:
    left, right = call.mask.rule.left, call.mask.rule.right
    if left is None and right is None:
        return texts.under_layout(call, None, origin)
    if left is None and right == 0:
        call, layout = call.with_options(causal=True), None
    else:
        layout = layouts.of_model(left, right, call.mask.length)
    return texts.under_layout(call, layout, origin, **call.offsets(False))


def _under_pattern(call: Call, pattern: LayerPattern, role: str, origin: Origin) -> Results:
    mask = call.mask
    if role == survey.TWO_WAY:
        pattern.check_grid(mask.length)
    if pattern.is_drawn and call.q.shape[1] != call.k.shape[1]:
        raise ValueError(
            "pattern has random blocks, which are drawn anew for each length, so it cannot "
            "continue from a cache"
        )

    def attend(call: Call) -> Results:
        layout = pattern.layout(mask.rule.left, mask.rule.right, call.mask.length)
        return texts.under_layout(call, layout, origin, **call.offsets(True))

    if pattern.is_drawn and (mask.tokens is not None or mask.rule.documents is not None):
        return texts.without_gaps(call, lambda x: texts.one_by_one(x, attend), True)
    return texts.without_gaps(call, attend)


def _under_top_blocks(call: Call, size: int, count: int, role: str) -> Results:
    def attend(call: Call) -> Results:
        return chosen.attend(call, size, count, role == survey.CAUSAL)

    if call.mask.rule.documents is not None:
        return texts.without_gaps(call, lambda x: texts.one_by_one(x, attend))
    return texts.without_gaps(call, attend)


def _call(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> Call:
    """Adds the options that carry the mask."""
    options = dict(options)
    if mask.real is not None:
        options["key_mask"] = mask.real.expand(q.shape[0], -1)
    if mask.rule.segments is not None:
        options["segment_ids"] = mask.rule.segments
    if mask.dense is not None:
        dense = as_operand("attention_mask", mask.dense, q, k.shape[1])
        if dense.dtype == torch.bool:
            options["mask"] = dense
        else:
            options["bias"] = dense + options["bias"] if "bias" in options else dense
    return Call(q, k, v, mask, options)


def _with_what_its_values_say(mask: Mask, batch: int, finds_padding: bool) -> Mask:
    """Only its values tell of the padding and the documents of a mask that was given dense."""
    assert mask.dense is not None
    visible = is_visible(mask.dense)
    visible = (visible[:, 0] if visible.shape[1] == 1 else visible.any(1)).expand(
        -1, mask.length, -1
    )
    real = visible.any(1) if finds_padding else None
    ids = mask.rule.documents
    if ids is None and not documents.is_surely_one(visible):
        ids = documents.from_visible(visible, real).expand(batch, -1)
    real = None if real is None else real.expand(batch, -1)
    rule = mask.rule._replace(documents=ids)
    return mask._replace(rule=rule, real=real, tokens=real, has_gaps=finds_padding)


def _with_sinks(results: Results, sinks: Tensor) -> Results:
    """A sink for each query is a result of its own, with a value of 0."""
    out, lse = results
    if sinks.shape != (shape := (*lse.mT.shape, 1)):
        raise ValueError(f"sinks must have shape {list(shape)}, got {list(sinks.shape)}")
    return merge([(out, lse), (torch.zeros_like(out), sinks[..., 0].mT)])


def attention_function(number: int) -> Callable[..., Any]:
    """For `AttentionInterface`, from the number of a setting."""
    _, block_size, count, _, tolerance = settings.by_number[number]

    def restricted(call: Call, place: survey.Place, role: str, origin: Origin) -> Results:
        if count is not None:
            return _under_top_blocks(call, block_size, count, role)
        pattern = LayerPattern(number, place.layer, block_size)
        rule = call.mask.rule
        may_have_spans = role == survey.CAUSAL and not rule.is_exact and rule.right != 0
        if may_have_spans and call.q.shape[1] > 1 and layouts.is_one_way(number, place.layer):
            rest, of_spans = spans.split(call)
            return merge([_under_pattern(rest, pattern, role, origin), of_spans])
        return _under_pattern(call, pattern, role, origin)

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
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
        indices: Tensor | None = None,
        block_indices: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        blocksparse_inputs: survey.Inputs | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        keywords.refuse_unknown(others, getattr(module, "config", None))
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if q.shape[0] != k.shape[0] and q.shape[0] == 1:  # learned queries
            q = q.expand(k.shape[0], -1, -1, -1)
        q_len, k_len = q.shape[1], k.shape[1]
        place = survey.place_of(module)
        inputs = survey.Inputs() if blocksparse_inputs is None else blocksparse_inputs
        if is_causal is None or (
            not is_causal and q_len == 1
        ):  # some models turn it off for a step
            is_causal = getattr(module, "is_causal", False) and not place.is_cross
        if indices is not None and place.masks_by_indices:  # a bias would only cost time
            attention_mask, is_causal, sliding_window = None, False, None
        mask = lazy.of_call(attention_mask, inputs.mask, q, k_len, is_causal, sliding_window)

        kept = None
        if mask.kept is not None:  # the others are computed too, and dropped
            q_len, kept = mask.kept
            q, some = q.new_zeros(q.shape[0], q_len, *q.shape[2:]), q
            q[:, kept] = some

        options: Options = {"scale": scaling, "softcap": softcap, "sink_logits": s_aux}
        if sinks is not None:
            options["return_lse"] = True
        if position_bias is not None:
            options["bias"] = as_operand("position_bias", position_bias, q, k_len)
        if tolerance and not module.training and scope.is_named(number, place):
            options["tolerance"] = tolerance
        if dropout and module.training:
            options["dropout"] = dropout
            options["seed"] = torch.randint(2**62, (2,), device=q.device)

        parts = []
        if mask.joined is not None:
            k_len, of_other = mask.joined
            options["return_lse"] = True
            theirs = {**options, "sink_logits": None}
            if "bias" in options:
                options["bias"], theirs["bias"] = options["bias"].tensor_split([k_len], 3)
            other = _call(q, k[:, k_len:], v[:, k_len:], of_other, theirs).reseeded()
            parts.append(_as_the_model_says(other, Origin()))
            k, v = k[:, :k_len], v[:, :k_len]

        is_indexed = place.has_indexer or indices is not None or block_indices is not None
        role = (
            survey.INDEXED if is_indexed else _role(place, mask, q_len == k_len, inputs.has_cache)
        )
        survey.note_role(place, role)
        is_restricted = not scope.why_unrestricted(number, place, role)
        if is_restricted and role == survey.TWO_WAY and q_len != k_len and is_zero(mask.q_offset):
            mask = mask.with_queries_last(q_len, k_len)

        found = mask.rule.documents
        if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
            ids = documents.from_bounds(cu_seq_lens_q, cu_seq_lens_k, q, k)
            ids = ids if found is None else documents.within_both(ids, found)
            mask = mask._replace(rule=mask.rule._replace(documents=ids))
        if mask.is_foreign and q_len == k_len and (is_restricted or role == survey.CAUSAL):
            mask = _with_what_its_values_say(mask, q.shape[0], is_restricted)
        origin, call = Origin(found, cu_seq_lens_q), _call(q, k, v, mask, options)
        if indices is not None:
            call = indexed.with_keys(call, indices)
        if block_indices is not None:
            results = indexed.in_blocks(call, block_indices, module, inputs.counts)
        elif is_restricted:
            results = restricted(call, place, role, origin)
        else:
            results = _as_the_model_says(call, origin)
        results = merge([results, *parts]) if parts else results
        results = results if kept is None else tuple(x[:, kept] for x in results)
        return (results if sinks is None else _with_sinks(results, sinks))[0], None

    return blocksparse_attention
