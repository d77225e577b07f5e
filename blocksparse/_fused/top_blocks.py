"""`top_blocks`, which makes a selection from the queries and keys."""

from blocksparse import _checks
from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor, untraced
from blocksparse._backends.ops import TOP_BLOCKS
from blocksparse._fused import arguments, known_places
from blocksparse._fused.selection import Selection, as_attributes, checked_settings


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
    q_offset: Tensor = None,
    k_offset: Tensor = None,
) -> Selection:
    """The `count` key blocks whose mean has the greatest product with each row's mean query.

    It takes the tensors of TensorFlow, PyTorch or JAX, stores no scores and has no gradient.

    Args:
        q: `[batch, q_len, heads, d]`.
        k: `[batch, k_len, kv_heads, d]`, where `kv_heads` divides `heads`.
        block_size: 8, 16, 32 or 64.
        count: of the blocks in a row. The lower id wins a tie.
        causal: leave out the blocks after a row's last query. Block 0 and the blocks of the row's
            own queries then come first, so `count` is at least 3.
        per_query: choose for each query. With False, each `block_size` rows of `q` choose together,
            which is faster but lets a query's neighbours, later ones too, sway what it sees.
        per_key_head: choose once for all the heads that share a key head.
        key_mask: as for `attention`. A block with no real key is never taken.
        q_offset: as for `attention`.
        k_offset: as for `attention`.

    Returns:
        A selection whose int32 ids ascend, with -1 in the unused slots at the end.
    """
    settings = checked_settings(block_size, causal, per_query)
    attributes = as_attributes(settings)
    attributes["per_key_head"] = 1 if _checks.flag("per_key_head", per_key_head) else 0
    attributes["count"] = _checks.whole_number("count", count, 1, _checks.MAX_BLOCKS)
    to = backend_of(q, k)
    inputs = {"q": to.constant(to.floats("q", q)), "k": to.constant(to.floats("k", k))}
    if to.can_warn():
        arguments.warn_of_likely_mistakes(to.shape(inputs["q"]), to.shape(inputs["k"]), None)
    if key_mask is not None:
        flags, poison = to.flags_and_poison("key_mask", key_mask)
        # An id cannot be NaN. Such a sample gets none, and `attention` gives it NaN for that mask.
        inputs["key_mask"] = flags if poison is None else flags & (poison[..., None] > 0)
    offsets = {"q_offset": q_offset, "k_offset": k_offset}
    offsets = {name: x for name, x in offsets.items() if x is not None}
    inputs.update({name: to.vector(name, x) for name, x in offsets.items()})
    if not to.op_checks_values:
        known_places.check(to, offsets, inputs, None)
    (ids,) = to.run(TOP_BLOCKS, inputs, attributes, {}, 1)
    return Selection(to.signed_ids(ids), settings[0], causal=settings[1], per_query=settings[2])
