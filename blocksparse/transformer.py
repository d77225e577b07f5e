"""`BlocksparseTransformer`: attention as three block-sparse ops, and the dense helpers."""

from __future__ import annotations

from functools import cached_property as _cached_property
from typing import TYPE_CHECKING

from blocksparse import _checks, _layout
from blocksparse._backends.interface import untraced as _untraced
from blocksparse._chain import reference as _reference
from blocksparse._chain import tables as _tables
from blocksparse._chain.dense import (
    clear_bst_constants,
    float_cast,
    masked_softmax,
    softmax,
    softmax_cross_entropy,
    transpose_0213,
)
from blocksparse._fused import attention as _attention
from blocksparse._structure import from_arrays as _from_arrays

if TYPE_CHECKING:
    from typing import Any

    import numpy as np

    from blocksparse._backends.interface import Tensor

    _Pairs = list[tuple[int, int]]

__all__ = [
    "BlocksparseTransformer",
    "clear_bst_constants",
    "float_cast",
    "masked_softmax",
    "softmax",
    "softmax_cross_entropy",
    "transpose_0213",
]


def _as_layout(
    layout: Any, block_size: int | None, heads: int | None, callback: Any
) -> _layout.Layout:
    if isinstance(layout, _layout.Layout):
        if block_size is not None and _checks.block_size_of(block_size) != layout.block_size:
            raise ValueError(
                f"block_size must be None or the Layout's {layout.block_size}, got {block_size}"
            )
        if callback is not None:
            raise ValueError("mask_callback must be None with a Layout, which has its own mask")
        return layout
    size = _checks.block_size_of(64 if block_size is None else block_size)
    if heads is None and len(_from_arrays.shape_of("layout", layout)) == 2:
        raise ValueError("heads is required when layout is [q_blocks, k_blocks], got None")
    return _layout.Layout._of(_from_arrays.from_blocks("layout", layout, size, callback))


def _lines(table: np.ndarray, count: int) -> list[list[_Pairs]]:
    heads = ([(first, second) for first, second in head] for head in table.tolist())
    return [[head[at : at + length] for at, length in head[:count]] for head in heads]


class BlocksparseTransformer:
    """Block-sparse matmuls and softmaxes over one layout, as TensorFlow ops.

    Dense tensors are `[batch, length, heads * size]`. Packed tensors hold the live blocks, as
    `[batch, heads, blocks, block_size, block_size]`.

    Args:
        layout: a `Layout`, or the blocks from which to make one.
        block_size: 8, 16, 32 or 64. None means 64, or the `Layout`'s own.
        heads: required with 2-D blocks; otherwise it defaults to the layout's first dimension.
        mask_callback: as for `Layout`.
        name: kept as the attribute `name`.
    """

    def __init__(
        self,
        layout: Any,
        block_size: int | None = None,
        heads: int | None = None,
        mask_callback: _from_arrays.MaskCallback | None = None,
        name: str | None = None,
    ) -> None:
        if heads is not None:
            heads = _checks.whole_number("heads", heads, 1, _checks.MAX_HEADS)
        self.layout = _as_layout(layout, block_size, heads, mask_callback)
        grid = self.layout._grid
        if grid.heads != 1 and heads not in (None, grid.heads):
            raise ValueError(f"layout must have 1 or heads={heads} heads, got {grid.heads}")
        self.name = name
        self.heads, self.lut_heads = heads or grid.heads, grid.heads
        self.blk_size, self.blk_shape = grid.block_size, (grid.block_size, grid.block_size)
        self.ctx_blks_q, self.ctx_blks_k = grid.q_blocks, grid.k_blocks
        self.blocks: int = self.nt_lut.shape[1]
        self.nn_max = int(self.nn_lut[:, : grid.q_blocks, 1].max())
        self.tn_max = int(self.tn_lut[:, : grid.k_blocks, 1].max())
        self.softmax_dtype: Any = None
        self._has_mask = mask_callback is not None or len(self.layout._structure.masks) > 0

    @property
    def nt_lut(self) -> np.ndarray:
        """int32 `[lut_heads, blocks, 2]`: the query block and key block of each block id."""
        return _tables.tables_of(self.layout).nt_lut

    @property
    def nn_lut(self) -> np.ndarray:
        """An (offset, count) for each query block, then (block id, key block) at the offsets."""
        return _tables.tables_of(self.layout).nn_lut

    @property
    def tn_lut(self) -> np.ndarray:
        """An (offset, count) for each key block, then (block id, query block) at the offsets."""
        return _tables.tables_of(self.layout).tn_lut

    @_cached_property
    def nt_list(self) -> list[_Pairs]:
        """For each head, the (query block, key block) of each live block."""
        return [[(q, k) for q, k in head if q != _tables.SPARE] for head in self.nt_lut.tolist()]

    @_cached_property
    def nn_list(self) -> list[list[_Pairs]]:
        """For each head and query block, the (block id, key block) of its live blocks."""
        return _lines(self.nn_lut, self.ctx_blks_q)

    @_cached_property
    def tn_list(self) -> list[list[_Pairs]]:
        """For each head and key block, the (block id, query block) of its live blocks."""
        return _lines(self.tn_lut, self.ctx_blks_k)

    @property
    def softmax_mask_np(self) -> np.ndarray | None:
        """`[lut_heads, blocks, b]`: a word for each query, with bit c for key column c."""
        return _tables.mask_words(self.layout) if self._has_mask else None

    @property
    def softmax_mask(self) -> np.ndarray | None:
        """`softmax_mask_np` as `[lut_heads, b, blocks]`."""
        return _tables.mask_words(self.layout).swapaxes(1, 2) if self._has_mask else None

    def block_coord(self, block: int, head: int = 0) -> tuple[int, int]:
        """The query block and key block of a block id; (-1, -1) for a spare block."""
        head = _checks.whole_number("head", head, 0, self.heads - 1) % self.lut_heads
        block = _checks.whole_number("block", block, -self.blocks, self.blocks - 1)
        query, key = self.nt_lut[head, block].tolist()
        return query, key

    def _ops(self) -> Any:
        from blocksparse._chain.tensorflow import ops

        return ops.Ops(self.layout, self.heads)

    @_untraced
    def query_key_op(
        self, q: Tensor, k: Tensor, name: str | None = None, bench: int = 0, dtype: Any = None
    ) -> Tensor:
        """Packed `q kᵀ`: float32 for float32 inputs, else bfloat16, unless `dtype` is given."""
        return self._ops().nt({"q": q, "k": k}, name, bench, dtype)

    @_untraced
    def nt_op(
        self, a: Tensor, b: Tensor, name: str | None = None, bench: int = 0, dtype: Any = None
    ) -> Tensor:
        """Packed `a bᵀ`, as `query_key_op`."""
        return self._ops().nt({"a": a, "b": b}, name, bench, dtype)

    @_untraced
    def weight_value_op(
        self, w: Tensor, v: Tensor, name: str | None = None, bench: int = 0
    ) -> Tensor:
        """Dense `w v` for packed `w`, in the type of `v`."""
        return self._ops().nn({"w": w, "v": v}, name, bench)

    @_untraced
    def nn_op(self, a: Tensor, b: Tensor, name: str | None = None, bench: int = 0) -> Tensor:
        """Dense `a b` for packed `a`, in the type of `b`."""
        return self._ops().nn({"a": a, "b": b}, name, bench)

    @_untraced
    def tn_op(self, a: Tensor, b: Tensor, name: str | None = None, bench: int = 0) -> Tensor:
        """Dense `aᵀ b` for packed `a`, in the type of `b`."""
        return self._ops().tn({"a": a, "b": b}, name, bench)

    @_untraced
    def softmax(self, x: Tensor, scale: Tensor = 1.0, dtype: Any = None) -> Tensor:
        """The softmax of packed `scale * x` over each query's live blocks, with no mask."""
        return self._ops().softmax(x, scale, self.softmax_dtype if dtype is None else dtype)

    @_untraced
    def masked_softmax(
        self,
        x: Tensor,
        scale: Tensor = 1.0,
        autoregress_at_key: Tensor = None,
        dtype: Any = None,
        *,
        key_mask: Tensor = None,
    ) -> Tensor:
        """`softmax` under the element mask. A query that sees no key gets weights of 0.

        Args:
            autoregress_at_key: with `n`, key `j` is seen from query `i` only if `j < n or j <= i`.
            key_mask: bool or int `[batch, k_len]`, positive where a key is real, else 0.
        """
        dtype = self.softmax_dtype if dtype is None else dtype
        return self._ops().masked_softmax(x, scale, dtype, autoregress_at_key, key_mask)

    @_untraced
    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`blocksparse.attention` on dense tensors, with the same options."""
        from blocksparse._chain.tensorflow import joined_heads

        return joined_heads.on_joined_heads(
            lambda *x: _attention.attention(x[0], x[1], x[2], self.layout, **options),
            self.heads,
            q=q,
            k=k,
            v=v,
        )

    @_untraced
    def to_dense(self, x: Tensor) -> Tensor:
        """Packed to `[batch, heads, q_len, k_len]`, with 0 outside the live blocks."""
        from blocksparse._chain.tensorflow import packing

        return packing.to_dense(self.layout, self.heads, x)

    @_untraced
    def from_dense(self, x: Tensor) -> Tensor:
        """The live blocks of `[batch, heads, q_len, k_len]`, packed."""
        from blocksparse._chain.tensorflow import packing

        return packing.from_dense(self.layout, self.heads, x)

    def _in_numpy(self) -> _reference.Reference:
        return _reference.Reference(self.layout, self.heads)

    def nt_test(self, A: Any, B: Any) -> np.ndarray:
        """`nt_op` in NumPy."""
        return self._in_numpy().nt(A, B)

    def nn_test(self, A: Any, B: Any) -> np.ndarray:
        """`nn_op` in NumPy."""
        return self._in_numpy().nn(A, B)

    def tn_test(self, A: Any, B: Any) -> np.ndarray:
        """`tn_op` in NumPy."""
        return self._in_numpy().tn(A, B)

    def masked_softmax_test(
        self, x: Any, scale: float = 1.0, autoregress_at_key: int | None = None
    ) -> np.ndarray:
        """`masked_softmax` in NumPy."""
        return self._in_numpy().softmax(x, scale, autoregress_at_key)

    def masked_softmax_grad_test(self, dy: Any, y: Any, scale: float = 1.0) -> np.ndarray:
        """The gradient of either softmax, from its output `y`, in NumPy."""
        return self._in_numpy().softmax_grad(dy, y, scale)
