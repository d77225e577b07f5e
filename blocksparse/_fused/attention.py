"""The fused op's one signature, and how its arguments become the op's inputs and attributes."""

from collections.abc import Callable

from blocksparse import _checks
from blocksparse._backends import sinks
from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Backend, Tensor, untraced
from blocksparse._backends.ops import (
    DENSE,
    DENSE_PACKED,
    DENSE_PAGED,
    IN_SAMPLES,
    PACKED,
    PAGED,
    SELECTED,
    SELECTED_PACKED,
    SELECTED_PAGED,
)
from blocksparse._checks import tolerance_of
from blocksparse._fused import arguments, known_places, passes, places
from blocksparse._fused.selection import Selection, as_attributes
from blocksparse._fused.tables import attention_inputs, causal_inputs, has_later_keys
from blocksparse._layout import Layout

_NO_RATES = {"softcap": 0.0, "dropout": 0.0}
_UNDER_A_SELECTION = {IN_SAMPLES: SELECTED, PACKED: SELECTED_PACKED, PAGED: SELECTED_PAGED}
_WITHOUT_A_LAYOUT = {IN_SAMPLES: DENSE, PACKED: DENSE_PACKED, PAGED: DENSE_PAGED}


def attention_for(
    module: str, choose: Callable[..., Backend], warns: bool = True
) -> Callable[..., Tensor]:
    """The public `attention` of a module, which runs in the framework choose(q, k, v)."""

    @untraced
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout | Selection | None = None,
        *,
        causal: bool = False,
        mask: Tensor = None,
        tolerance: float = 0.0,
        scale: Tensor = None,
        key_mask: Tensor = None,
        segment_ids: Tensor = None,
        q_offset: Tensor = None,
        k_offset: Tensor = None,
        cu_seqlens: Tensor = None,
        page_table: Tensor = None,
        k_lengths: Tensor = None,
        softcap: float | None = None,
        alibi_slopes: Tensor = None,
        relative_bias: Tensor = None,
        bias: Tensor = None,
        sink_logits: Tensor = None,
        dropout: float = 0.0,
        seed: Tensor = None,
        return_lse: bool = False,
    ) -> Tensor:
        """Computes block-sparse attention without storing the attention matrix.

        The inputs may be TensorFlow, PyTorch or JAX tensors, and the result is in the same
        framework. Below, `i` is a query's position and `j` a key's.

        Args:
            q: the queries, `[batch, q_len, heads, d]`.
            k: the keys, `[batch, k_len, kv_heads, d]`, where `kv_heads` divides `heads`.
            v: the values, `[batch, k_len, kv_heads, dv]`.
            layout: the blocks to compute: a `Layout`, a `Selection`, or None for all. Inputs that
                are shorter than a layout use its top-left corner.
            causal: also hides the keys after each query. It requires `q_offset` if `q` and `k`
                differ in length.
            mask: an attention mask, bool `[batch or 1, heads or 1, q_len or 1, k_len]`, true where
                the query may attend to the key. Fully masked blocks are skipped.
            tolerance: lets each query skip keys that together hold at most this fraction of its
                softmax weight, with `0 <= tolerance < 1`. It allows no gradient or dropout.
            scale: multiplies the scores; `d ** -0.5` by default. A tensor gets a gradient.
            key_mask: a padding mask, bool or int `[batch, k_len]`, non-zero for real keys.
            segment_ids: int `[batch, length]`, or a pair for queries and keys. Tokens attend only
                where their ids are equal.
            q_offset: the position of the first query, as in decoding: an int, a scalar tensor or
                `[batch]`.
            k_offset: the position of the first key, in the same forms. It requires `q_offset`.
                Both may then be negative, and rows at negative positions are padding.
            cu_seqlens: the cumulative lengths of `n` sequences packed into a batch of 1, int
                `[n + 1]`, ascending from 0. Positions and a selection's ids restart in each
                sequence. A pair, for queries and keys, requires `q_offset`, a scalar or `[n]`.
            page_table: for a paged KV cache, int `[batch, pages per sample]`, negative for a
                missing page. `k` and `v` are then `[pages, page_size, kv_heads, size]`, and
                `key_mask` is `[pages, page_size]`. It requires `k_lengths` and `q_offset`, and
                allows no gradient.
            k_lengths: with `page_table`, the number of keys in each sample, int `[batch]`.
            softcap: turns each scaled score `s` into `softcap * tanh(s / softcap)`.
            alibi_slopes: `[heads]`. `slope * abs(i - j)` is subtracted from the score.
            relative_bias: `[heads or 1, 2 * R + 1]`. Entry `clip(j - i, -R, R) + R` is added to
                the score.
            bias: `[batch or 1, heads or 1, q_len or 1, k_len]`, float32 or the dtype of `q`, added
                to the scores. `-inf` hides a key, and blocks that are all `-inf` are skipped.
            sink_logits: `[heads]`, one more logit in each softmax, unscaled, whose value vector is
                0. The sinks, the slopes and both biases get gradients.
            dropout: the probability of dropping each weight, after the softmax.
            seed: required for dropout: an int or an int tensor `[2]`. Change it at each step.
            return_lse: also returns the log-sum-exp of each query's scores, for `merge`.

        Returns:
            The output, `[batch, q_len, heads, dv]`, which is 0 for a query that sees no key. With
            `return_lse`, the pair `(out, lse)`, where `lse` is float32 `[batch, q_len, heads]`.
        """
        fixed = layout if isinstance(layout, Layout) else None
        if fixed is None and layout is not None:
            arguments.check_selection(layout)
        if type(causal) is not bool:
            causal = _checks.flag("causal", causal)
        attributes = _NO_RATES
        if softcap is not None or type(dropout) is not float or dropout != 0:
            attributes = arguments.rates(softcap, dropout)
        op = IN_SAMPLES
        placed: dict[str, Tensor] = {}
        if (
            k_offset is not None
            or cu_seqlens is not None
            or page_table is not None
            or k_lengths is not None
        ):
            op, placed = places.choose_op(
                q_offset, k_offset, cu_seqlens, page_table, k_lengths, segment_ids, bias, mask
            )
        to = choose(q, k, v)
        inputs = to.dense_inputs(q, k, v)
        if warns and op == IN_SAMPLES and to.can_warn():
            arguments.warn_of_likely_mistakes(to.shape(inputs["q"]), to.shape(inputs["k"]), fixed)
        if scale is not None:
            inputs["scale"] = to.scalar("scale", scale)
        if (type(tolerance) is not float or tolerance != 0) and (share := tolerance_of(tolerance)):
            inputs["tolerance"] = to.scalar("tolerance", share)
        poison = None
        if key_mask is not None:
            inputs["key_mask"], poison = to.flags_and_poison("key_mask", key_mask)
        if segment_ids is not None:
            inputs.update(arguments.segment_inputs(to, segment_ids))
        if placed:
            inputs.update(places.as_inputs(to, placed))
        if q_offset is not None:
            placed["q_offset"], inputs["q_offset"] = q_offset, to.vector("q_offset", q_offset)
        if not to.op_checks_values:
            known_places.check(to, placed, inputs, fixed)
        if alibi_slopes is not None:
            inputs["alibi_slopes"] = to.real("alibi_slopes", alibi_slopes)
        if relative_bias is not None:
            inputs["relative_bias"] = to.real("relative_bias", relative_bias)
        if bias is not None:
            inputs["bias"] = to.bias("bias", bias)
        if mask is not None:
            inputs["mask"] = to.bools("mask", mask)
        if seed is not None and attributes["dropout"] > 0:
            inputs["seed"] = to.vector("seed", seed)
        in_passes = fixed is not None and fixed._passes and not placed and mask is None
        later_sinks = None
        if sink_logits is not None:
            inputs["sink_logits"] = to.real("sink_logits", sink_logits)
            if in_passes or not to.op_takes_sinks:
                inputs, later_sinks = sinks.apart(to, inputs)

        wanted = 2 if return_lse or later_sinks is not None else 1
        if layout is None:
            attributes = {**arguments.dense_attributes(to, inputs, causal), **attributes}
            results = to.run(_WITHOUT_A_LAYOUT[op], inputs, attributes, arguments.LABELS, wanted)
        elif not isinstance(layout, Layout):
            inputs["blocks"] = to.block_ids("blocks", layout.blocks)
            settings = layout.block_size, causal or layout.causal, layout.per_query
            attributes = {**as_attributes(settings), **attributes}
            results = to.run(_UNDER_A_SELECTION[op], inputs, attributes, arguments.LABELS, wanted)
        else:
            if causal and not placed:
                arguments.check_equal_lengths(to, inputs)
            is_cut = causal and to.derived(layout, has_later_keys)
            tables = causal_inputs if is_cut else attention_inputs
            if in_passes:
                results = passes.run(
                    to, layout, tables, inputs, attributes, arguments.LABELS, wanted
                )
            else:
                results = to.run_layout(
                    op, inputs, attributes, layout, tables, arguments.LABELS, wanted
                )
        if later_sinks is not None:
            results = sinks.join(to, results, later_sinks)
        if poison is not None:
            poison = places.poison_of_samples(to, poison, inputs)
            results = [to.poisoned(x, poison) for x in results[:wanted]]
        return (results[0], results[1]) if return_lse else results[0]

    attention.__module__, attention.__qualname__ = module, "attention"  # so that it pickles
    return attention


attention = attention_for("blocksparse", backend_of)
