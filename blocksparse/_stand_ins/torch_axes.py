"""From the axes of PyTorch's attention, of which any number may broadcast, to the op's four."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


def without_repeats(mask: Tensor) -> Tensor:
    """Undoes an `expand`, so that no reshape or cast copies the repeats out."""
    if mask.requires_grad:  # each repeat has a gradient of its own
        return mask
    for axis, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[axis] > 1:
            mask = mask.narrow(axis, 0, 1)
    return mask


def with_axes(x: Tensor, count: int) -> Tensor:
    return x if x.dim() >= count else x[(None,) * (count - x.dim())]


def are_contiguous(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """And plain: a subclass such as `DTensor` may have its heads on several devices."""
    return type(q) is Tensor and q.is_contiguous() and k.is_contiguous() and v.is_contiguous()


def _unfit(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> ValueError:
    heads = "divide the query's" if enable_gqa else "broadcast too, unless enable_gqa=True"
    return ValueError(
        "query, key and value must be [..., heads, length, size] with leading axes that "
        f"broadcast, and the heads of key and value must {heads}; got {list(q.shape)}, "
        f"{list(k.shape)} and {list(v.shape)}"
    )


def broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With the same outer axes, at least one, and key heads that each serve a group of heads."""
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise _unfit(q, k, v, enable_gqa)
    given, count = (q, k, v), max(4, q.dim(), k.dim(), v.dim())
    q, k, v = with_axes(q, count), with_axes(k, count), with_axes(v, count)
    leading = []
    for axis in range(count - 3 if enable_gqa else count - 2):
        sizes = [x.shape[axis] for x in (q, k, v) if x.shape[axis] != 1] or [1]
        if any(size != sizes[0] for size in sizes):
            raise _unfit(*given, enable_gqa)
        leading.append(sizes[0])
    outer, heads = leading[: count - 3], q.shape[-3] if enable_gqa else leading[-1]
    if heads != 0 and (heads % k.shape[-3] != 0 or heads % v.shape[-3] != 0):
        raise _unfit(*given, enable_gqa)
    if k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    return (
        q.expand(*outer, heads, -1, -1),
        k.expand(*outer, -1, -1, -1),
        v.expand(*outer, -1, -1, -1),
    )


def check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    shape, scores = mask.shape, (*q.shape[:-1], k.shape[-2])
    fits = len(shape) <= len(scores)
    for axis in range(-len(shape), 0):
        fits = fits and (shape[axis] == 1 or shape[axis] == scores[axis])
    if not fits:
        raise ValueError(
            f"attn_mask must broadcast to the scores {list(scores)}, got {list(mask.shape)}"
        )


class Folding(NamedTuple):
    """Which leading axes become the op's batch, and which its heads. The last is among those."""

    batch: list[int]
    heads: list[int]

    def fold(self, x: Tensor) -> Tensor:
        """To `[batch, heads, length, size]`."""
        batch = math.prod([x.shape[axis] for axis in self.batch])
        heads = math.prod([x.shape[axis] for axis in self.heads])
        return x.permute(*self.batch, *self.heads, -2, -1).reshape(batch, heads, *x.shape[-2:])

    def unfold(self, x: Tensor, leading: Sequence[int]) -> Tensor:
        order = self.batch + self.heads
        x = x.reshape(*[leading[axis] for axis in order], *x.shape[-2:])
        return x.movedim(tuple(range(len(order))), tuple(order))


def folding_for(leading: Sequence[int], mask: Tensor | None) -> Folding:
    """A mask must have all the axes of each group or none, or it would have to be repeated."""
    outer, last = list(range(len(leading) - 1)), len(leading) - 1
    if mask is None:
        return Folding(outer, [last])
    has = [axis for axis in outer if mask.shape[axis] != 1]
    lacks = [axis for axis in outer if mask.shape[axis] == 1]
    if not has or all(leading[axis] == 1 for axis in lacks):
        return Folding(outer, [last])
    return Folding(has, [*lacks, last]) if mask.shape[last] == 1 else Folding(lacks, [*has, last])
