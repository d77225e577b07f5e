"""The options that say where the sequences lie: offsets, bounds and pages."""

from collections.abc import Mapping
from typing import Any

from blocksparse._backends.interface import Backend, Tensor
from blocksparse._backends.ops import IN_SAMPLES, PACKED, PAGED

BOUNDS = ("q_bounds", "k_bounds")


def _is_pair(cu_seqlens: Any) -> bool:
    """Two bounds make one sequence, and two vectors a pair."""

    def is_vector(x: Any) -> bool:
        shape = getattr(x, "shape", ())
        return (
            isinstance(x, (list, tuple, range))
            or getattr(shape, "rank", 0) is None
            or len(shape) > 0
        )

    return (
        isinstance(cu_seqlens, (list, tuple))
        and len(cu_seqlens) == 2
        and is_vector(cu_seqlens[0])
        and is_vector(cu_seqlens[1])
    )


def choose_op(
    q_offset: Tensor,
    k_offset: Tensor,
    cu_seqlens: Tensor,
    page_table: Tensor = None,
    k_lengths: Tensor = None,
    segment_ids: Tensor = None,
    bias: Tensor = None,
    mask: Tensor = None,
) -> tuple[str, dict[str, Any]]:
    """The form of the fused op and, by its names, the options given besides `q_offset`."""
    if page_table is not None:
        if k_lengths is None:
            raise ValueError("page_table needs k_lengths: the number of each sample's keys")
        if cu_seqlens is not None:
            raise ValueError("cu_seqlens cannot be given with page_table")
        if k_offset is not None:
            raise ValueError("k_offset cannot be given with page_table; mark dropped pages with -1")
        if segment_ids is not None:
            raise ValueError("segment_ids cannot be given with page_table")
        if bias is not None:
            raise ValueError("bias cannot be given with page_table; relative_bias can")
        if mask is not None:
            raise ValueError("mask cannot be given with page_table; key_mask and causal can")
        return PAGED, {"page_table": page_table, "k_lengths": k_lengths}
    if k_lengths is not None:
        raise ValueError("k_lengths needs page_table; without pages, hide keys with key_mask")
    if cu_seqlens is None:
        return IN_SAMPLES, {"k_offset": k_offset}
    if k_offset is not None:
        raise ValueError("k_offset cannot be given with cu_seqlens, whose keys each count from 0")
    if not _is_pair(cu_seqlens):
        cu_seqlens = cu_seqlens, cu_seqlens
    elif q_offset is None:
        raise ValueError(
            "a pair of cu_seqlens needs q_offset: the position of each sequence's first query, "
            "even if it is 0"
        )
    return PACKED, {"q_bounds": cu_seqlens[0], "k_bounds": cu_seqlens[1]}


def as_inputs(to: Backend, given: Mapping[str, Any]) -> dict[str, Tensor]:
    if "k_offset" in given:
        return {"k_offset": to.vector("k_offset", given["k_offset"])}
    return {
        name: to.integers("cu_seqlens" if name in BOUNDS else name, x) for name, x in given.items()
    }


def poison_of_samples(to: Backend, poison: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """From a factor for each row of key_mask. With pools, a sample takes those of its pages."""
    if "page_table" not in inputs:
        return poison
    math, table, mask = to.math, inputs["page_table"], inputs["key_mask"]
    if list(to.shape(poison) or []) == [0]:
        return to.real("key_mask", 1.0)
    starts = (math.cumsum(math.ones_like(table), 1) - 1) * to.size(mask, 1)
    in_use = (starts < inputs["k_lengths"][:, None]) & (table >= 0) & (table < to.size(mask, 0))
    is_bad = ~(to.take(poison, math.where(in_use, table, 0 * table)) > 0)
    return math.where(to.any_along_rows(in_use & is_bad), float("nan"), 1.0)
