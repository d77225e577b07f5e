"""`top_blocks` in a model: every token chooses alone, among what the model's mask shows it."""

import torch
from torch import Tensor

from blocksparse._backends.torch.private import holds_for_all_sizes
from blocksparse._fused.selection import Selection
from blocksparse._fused.top_blocks import top_blocks
from blocksparse._transformers.calls.call import Call, Options, Results

_QUERIES_AT_ONCE = 512  # which bounds the memory of their scores


def _for_each_sample(offset: int | Tensor, like: Tensor) -> Tensor:
    zeros = torch.zeros(like.shape[0], dtype=torch.int64, device=like.device)
    return (zeros + offset)[:, None]


class _Chooser:
    """The rule of `top_blocks`, under a mask that the op does not take.

    A causal query keeps the first block that it sees, and its own. Keys that it does not see have
    no say: a block that a window or chunk cuts is kept unjudged, since a cache may have dropped the
    rest, and under any other mask a block is judged by its visible keys.
    """

    def __init__(self, call: Call, placed: Options, size: int, is_causal: bool) -> None:
        self.call, self.size, self.is_causal = call, size, is_causal
        self.dense = None if call.mask.rule.is_exact else call.visible()
        k, k_len = call.k.detach().float(), call.k.shape[1]
        self.q_offset = _for_each_sample(placed.get("q_offset", 0), k)
        k_offset = _for_each_sample(placed.get("k_offset", 0), k)
        self.first_block = k_offset.clamp(min=0) // size
        # The keys lie in whole blocks of positions: `[batch, blocks, size]`.
        self.blocks = self.first_block + torch.arange(k_len // size + 2, device=k.device)
        self.positions = self.blocks[..., None] * size + torch.arange(size, device=k.device)
        rows = self.positions - k_offset[..., None]
        self.rows = rows.clamp(0, k_len - 1)
        self.real = self.rows == rows
        if "key_mask" in call.options:
            self.real = self.real & self._of_keys(call.options["key_mask"])
        self.keys = torch.where(self.real[..., None, None], self._of_keys(k), 0)
        self.counts = self.real.sum(2)
        self.means = self.keys.sum(2) / self.counts.clamp(min=1)[..., None, None]

    def _of_keys(self, x: Tensor) -> Tensor:
        samples = torch.arange(x.shape[0], device=self.rows.device)[:, None, None]
        return x.to(self.rows.device)[samples, self.rows]

    def _visible(self, rows: slice, i: Tensor) -> Tensor:
        """`[batch, queries, heads or 1, blocks, size]`."""
        rule, options = self.call.mask.rule, self.call.options
        i, j = i[..., None], self.positions[:, None, None]
        visible = self.real[:, None, None].expand(-1, i.shape[1], -1, -1, -1)
        if rule.left is not None:
            visible = visible & (j >= i - rule.left)
        if rule.right is not None:
            visible = visible & (j <= i + rule.right)
        if "segment_ids" in options:
            of_queries, of_keys = options["segment_ids"]
            of_queries = of_queries.to(i.device)[:, rows, None, None, None]
            visible = visible & (of_queries == self._of_keys(of_keys)[:, None, None])
        if self.dense is None:
            return visible
        dense = self.dense.expand(i.shape[0], -1, self.call.q.shape[1], -1)[:, :, rows]
        return visible & self._of_keys(dense.transpose(1, 3)).permute(0, 3, 4, 1, 2)

    def _products(self, rows: slice, keys: Tensor) -> Tensor:
        """Of `keys`, `[batch, ..., kv_heads, d]`, as `[batch, queries, heads, ...]`."""
        q = self.call.q[:, rows].detach().float().unflatten(2, (keys.shape[-2], -1))
        with torch.autocast(q.device.type, enabled=False):
            return torch.einsum("bqhgd,b...hd->bqhg...", q, keys).flatten(2, 3)

    def ids(self, rows: slice, count: int) -> Tensor:
        rule = self.call.mask.rule
        queries = torch.arange(self.call.q.shape[1], device=self.rows.device)[rows]
        i = (self.q_offset + queries)[..., None, None]
        visible = self._visible(rows, i)
        seen = visible.sum(4, dtype=torch.int32)
        if rule.is_exact and (rule.segments is None or rule.left is not None):
            scores, is_kept = self._products(rows, self.means), seen < self.counts[:, None, None]
        else:
            sums = torch.where(visible, self._products(rows, self.keys), 0).sum(4)
            scores, is_kept = sums / seen, torch.zeros_like(seen, dtype=torch.bool)
        if self.is_causal:
            is_own = self.blocks[:, None, None] == i // self.size
            is_kept = is_kept | is_own | ((seen > 0).cumsum(3) == 1)
        scores = torch.where(seen > 0, torch.where(is_kept, torch.inf, scores), -torch.inf)
        scores = torch.nn.functional.pad(scores, (0, count), value=-torch.inf)
        best, found = scores.topk(count, sorted=False)
        return torch.where(best == -torch.inf, -1, found + self.first_block[..., None, None]).int()


def _window(left: int | None, right: int | None, like: Tensor) -> Tensor:
    """A `relative_bias` that hides what lies beyond the reaches."""
    most = max(left or 0, right or 0) + 1
    distances = torch.arange(-most, most + 1, device=like.device)
    low, high = -most if left is None else -left, most if right is None else right
    return torch.where((distances >= low) & (distances <= high), 0.0, -torch.inf).float()[None]


def attend(call: Call, size: int, count: int, is_causal: bool) -> Results:
    """For a call with one text in each sample, and no padding between its tokens."""
    mask, placed = call.mask, call.offsets(True)
    left, right = (
        None if x is None or (x > 0 and holds_for_all_sizes(mask.length <= x + 1)) else x
        for x in (mask.rule.left, mask.rule.right)
    )
    has_window = left is not None or right not in (None, 0)
    if mask.rule.is_exact and mask.rule.segments is None and not has_window:
        known = {**placed, "key_mask": call.options.get("key_mask")}
        chosen = top_blocks(call.q, call.k, size, count, causal=right == 0, per_query=True, **known)
        return call.run(chosen, **placed)

    if is_causal and count < 3:
        raise ValueError(f"top_blocks must be at least 3 for causal attention, got {count}")
    chooser = _Chooser(call, placed, size, is_causal)
    if torch.compiler.is_compiling():  # a loop would tie the graph to one length
        ids = chooser.ids(slice(None), count)
    else:
        most, firsts = (
            min(count, chooser.counts.shape[1]),
            range(0, call.q.shape[1], _QUERIES_AT_ONCE),
        )
        ids = torch.cat([chooser.ids(slice(n, n + _QUERIES_AT_ONCE), most) for n in firsts], 1)
    if has_window:
        placed["relative_bias"] = _window(left, right, call.q)
    return call.run(Selection(ids, size, causal=right == 0, per_query=True), **placed)
