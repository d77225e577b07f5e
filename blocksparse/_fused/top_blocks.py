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
    """The `count` key blocks whose mean has the greatest product with each query.

    It takes the tensors of TensorFlow, PyTorch or JAX, stores no scores and has no gradient.

    Args:
        q: `[batch, q_len, heads, d]`.
        k: `[batch, k_len, kv_heads, d]`, where `kv_heads` divides `heads`.
        block_size: 8, 16, 32 or 64.
        count: of the blocks in a row. The lower id wins a tie.
        causal: leave out the blocks after a query. The first block of its text and its own block
            then come first, and `count` is at least 3.
        per_query: choose for each query. With False, each `block_size` rows of `q` choose together,
            which is faster but lets a query's neighbours, later ones too, sway what it sees.
        per_key_head: choose once for all the heads that share a key head.
        key_mask: as for `attention`. A block with no real key is never taken.
        segment_ids: as for `attention`. A query judges each block by the keys of its own segment,
            and takes none that has no such key.
        q_offset: as for `attention`.
        k_offset: as for `attention`.
        cu_seqlens: as for `attention`. Ids then count from each sequence's start.

    Returns:
        A selection whose int32 ids ascend, with -1 in the unused entries at the end.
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
