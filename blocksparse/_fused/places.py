"""The options that say where the sequences lie: offsets, bounds and pages."""

from typing import Any, NamedTuple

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


class Places(NamedTuple):
    """As the user gave them."""

    q_offset: Tensor
    k_offset: Tensor
    cu_seqlens: Tensor
    page_table: Tensor
    k_lengths: Tensor

    def op(self, has_segments: bool) -> str:
        """The form of the fused op that takes these, if they go together."""
        if self.page_table is None and self.k_lengths is not None:
            raise ValueError("k_lengths needs page_table; without pages, hide keys with key_mask")
        if self.page_table is not None:
            if self.k_lengths is None:
                raise ValueError("page_table needs k_lengths: the number of each sample's keys")
            if self.cu_seqlens is not None:
                raise ValueError("cu_seqlens cannot be given with page_table")
            if self.k_offset is not None:
                raise ValueError(
                    "k_offset cannot be given with page_table; mark dropped pages with -1"
                )
            if has_segments:
                raise ValueError("segment_ids cannot be given with page_table")
            return PAGED
        if self.cu_seqlens is None:
            return IN_SAMPLES
        if self.k_offset is not None:
            raise ValueError(
                "k_offset cannot be given with cu_seqlens, whose sequences each start at key 0"
            )
        if self.q_offset is None and _is_pair(self.cu_seqlens):
            raise ValueError(
                "a pair of cu_seqlens needs q_offset: the position of each sequence's first query, "
                "even if it is 0"
            )
        return PACKED

    def by_input(self) -> dict[str, Any]:
        """Those that are given, by the op's names for them."""
        q_offset, k_offset, bounds, page_table, k_lengths = self
        given = {}
        if q_offset is not None:
            given["q_offset"] = q_offset
        if k_offset is not None:
            given["k_offset"] = k_offset
        if bounds is not None:
            given["q_bounds"], given["k_bounds"] = bounds if _is_pair(bounds) else (bounds, bounds)
        if page_table is not None:
            given["page_table"], given["k_lengths"] = page_table, k_lengths
        return given

    def inputs(self, to: Backend) -> dict[str, Tensor]:
        tensors = {}
        for name, value in self.by_input().items():
            x = to.integers("cu_seqlens" if name in BOUNDS else name, value)
            tensors[name] = to.vector(name, x) if name.endswith("offset") else x
        return tensors
