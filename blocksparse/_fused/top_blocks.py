"""`top_blocks`, which makes a selection from the queries and keys."""

from blocksparse import _checks
from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor, untraced
from blocksparse._backends.ops import PACKED_TOP_BLOCKS, TOP_BLOCKS
from blocksparse._fused import arguments, known_places, places
from blocksparse._fused.selection import Selection, as_attributes, checked_settings

_LABELS = arguments.LABELS | {"text_mask": "key_mask"}


@untraced
def top_blocks(
    q: Tensor,
    k: Tensor,
    block_size: int,
    count: int,
    *,
    causal: bool = False,
    per_query: bool = True,
    per_key_head: bool = False,
    key_mask: Tensor = None,
    segment_ids: Tensor = None,
    q_offset: Tensor = None,
    k_offset: Tensor = None,
    cu_seqlens: Tensor = None,
) -> Selection:
    """Picks the `count` best key blocks for each query, as a `Selection` for `attention`.

    A block's score is the dot product of the query with the mean of the block's visible keys. The
    inputs may be TensorFlow, PyTorch or JAX tensors. The choice has no gradient. Pass the same
    `key_mask`, `segment_ids`, offsets and `cu_seqlens` to `attention`.

    Args:
        q: the queries, `[batch, q_len, heads, d]`.
        k: the keys, `[batch, k_len, kv_heads, d]`, where `kv_heads` divides `heads`.
        block_size: the number of keys in a block: 8, 16, 32 or 64.
        count: the number of blocks to pick. The lower id wins a tie.
        causal: excludes the blocks after the query, and always picks the query's own block and the
            first block of its sequence or segment. `count` must be at least 3.
        per_query: if False, each group of `block_size` queries chooses once, by its mean. That is
            faster, but later queries then affect earlier ones, so do not train a decoder with it.
        per_key_head: the heads that share a KV head choose once, by their mean.
        key_mask: a padding mask, as in `attention`. A block of only padding is never picked.
        segment_ids: as in `attention`. A query scores each block by the keys of its own segment,
            and never picks a block without such a key.
        q_offset: the position of the first query, as in `attention`.
        k_offset: the position of the first key, as in `attention`.
        cu_seqlens: the cumulative lengths of packed sequences, as in `attention`. Ids then count
            from the start of each sequence.

    Returns:
        A selection whose int32 block ids are in ascending order, padded at the end with -1.
    """
    settings = checked_settings(block_size, causal, per_query)
    attributes = as_attributes(settings)
    attributes["per_key_head"] = 1 if _checks.flag("per_key_head", per_key_head) else 0
    attributes["count"] = _checks.whole_number("count", count, 1, _checks.MAX_BLOCKS)
    to = backend_of(q, k)
    inputs = {"q": to.constant(to.floats("q", q)), "k": to.constant(to.floats("k", k))}
    if cu_seqlens is None and to.can_warn():
        arguments.warn_of_likely_mistakes(to.shape(inputs["q"]), to.shape(inputs["k"]), None)
    if key_mask is not None:
        flags, poison = to.flags_and_poison("key_mask", key_mask)
        # An id cannot be NaN. Such a sample gets none, and `attention` gives it NaN for that mask.
        flags = flags if poison is None else flags & (poison[..., None] > 0)
        inputs["text_mask" if settings[2] else "key_mask"] = flags
    if segment_ids is not None:
        inputs.update(arguments.segment_inputs(to, segment_ids))
    placed: dict[str, Tensor] = {}
    if k_offset is not None or cu_seqlens is not None:
        placed = places.choose_op(q_offset, k_offset, cu_seqlens)[1]
        inputs.update(places.as_inputs(to, placed))
    if q_offset is not None:
        placed["q_offset"], inputs["q_offset"] = q_offset, to.vector("q_offset", q_offset)
    if not to.op_checks_values:
        known_places.check(to, placed, inputs, None)
    op = TOP_BLOCKS if cu_seqlens is None else PACKED_TOP_BLOCKS
    (ids,) = to.run(op, inputs, attributes, _LABELS, 1)
    chosen = Selection(to.signed_ids(ids), settings[0], causal=settings[1], per_query=settings[2])
    # Copies, since a loop that decodes may count its offset up in place.
    chosen._places = {name: inputs[name] + 0 for name in ("q_offset", "q_bounds") if name in inputs}
    return chosen
