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
    """Block-sparse attention as three TensorFlow ops: a matmul, a softmax and another matmul.

    Use it to read or change the scores between the ops. Otherwise use `blocksparse.attention`,
    which stores no scores.

    *Dense* tensors are `[batch, length, heads * size]`, with exactly the layout's query or key
    length. *Packed* tensors are `[batch, heads, blocks, block_size, block_size]`, and hold only the
    *live* blocks, those that the layout computes. A *block id* is an index along `blocks`.

    Args:
        layout: a `Layout`, or an array `[q_blocks, k_blocks]` or `[heads, q_blocks, k_blocks]`
            that is non-zero for live blocks.
        block_size: 8, 16, 32 or 64. The default is the `Layout`'s own, or else 64.
        heads: the number of heads. It is required with a 2-D array, and otherwise defaults to the
            layout's first dimension.
        mask_callback: with an array, a function that returns the mask within each live block, as
            for `Layout`.
        name: stored as the attribute `name`.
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
        """The mask within each block, or None if there is none.

        It is `[lut_heads, blocks, block_size]`: one word per query, with bit c for key column c.
        """
        return _tables.mask_words(self.layout) if self._has_mask else None

    @property
    def softmax_mask(self) -> np.ndarray | None:
        """`softmax_mask_np`, transposed to `[lut_heads, block_size, blocks]`."""
        return _tables.mask_words(self.layout).swapaxes(1, 2) if self._has_mask else None

    def block_coord(self, block: int, head: int = 0) -> tuple[int, int]:
        """Finds where a packed block lies in the attention matrix.

        Args:
            block: a block id.
            head: the head that the block belongs to.

        Returns:
            `(query block, key block)`, or `(-1, -1)` if this head has too few live blocks.
        """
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
        """Computes the scores `q kᵀ` in the live blocks, unscaled and unmasked.

        Args:
            q: dense queries, `[batch, q_len, heads * size]`.
            k: dense keys, `[batch, k_len, heads * size]`.
            name: a name for the op.
            bench: in eager code, times this many runs and prints the rate.
            dtype: the dtype of the scores. The default is float32 for float32 inputs, and
                otherwise bfloat16.

        Returns:
            The packed scores.
        """
        return self._ops().nt({"q": q, "k": k}, name, bench, dtype)

    @_untraced
    def nt_op(
        self, a: Tensor, b: Tensor, name: str | None = None, bench: int = 0, dtype: Any = None
    ) -> Tensor:
        """Returns packed `a bᵀ` for dense `a` and `b`. This is the same op as `query_key_op`."""
        return self._ops().nt({"a": a, "b": b}, name, bench, dtype)

    @_untraced
    def weight_value_op(
        self, w: Tensor, v: Tensor, name: str | None = None, bench: int = 0
    ) -> Tensor:
        """Computes `w v`, each query's weighted sum of the values.

        Args:
            w: packed attention weights.
            v: dense values, `[batch, k_len, heads * size]`.
            name: a name for the op.
            bench: in eager code, times this many runs and prints the rate.

        Returns:
            Dense `[batch, q_len, heads * size]`, in the dtype of `v`.
        """
        return self._ops().nn({"w": w, "v": v}, name, bench)

    @_untraced
    def nn_op(self, a: Tensor, b: Tensor, name: str | None = None, bench: int = 0) -> Tensor:
        """Returns dense `a b` for packed `a`. This is the same op as `weight_value_op`."""
        return self._ops().nn({"a": a, "b": b}, name, bench)

    @_untraced
    def tn_op(self, a: Tensor, b: Tensor, name: str | None = None, bench: int = 0) -> Tensor:
        """Computes `aᵀ b`, as needed for the gradients of keys and values.

        Args:
            a: a packed tensor.
            b: dense `[batch, q_len, heads * size]`.
            name: a name for the op.
            bench: in eager code, times this many runs and prints the rate.

        Returns:
            Dense `[batch, k_len, heads * size]`, in the dtype of `b`.
        """
        return self._ops().tn({"a": a, "b": b}, name, bench)

    @_untraced
    def softmax(self, x: Tensor, scale: Tensor = 1.0, dtype: Any = None) -> Tensor:
        """Computes the softmax over each query's live blocks, ignoring masks within blocks.

        Args:
            x: packed scores.
            scale: the factor on the scores: a number, or a scalar tensor, which gets a gradient.
            dtype: the dtype of the weights. The default is the attribute `softmax_dtype` if you
                set it, and otherwise the dtype of `x`.

        Returns:
            The packed weights.
        """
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
        """Computes the softmax over the keys that the layout and the given masks allow.

        Args:
            x: packed scores.
            scale: as for `softmax`.
            autoregress_at_key: an int or a tensor `n`, for causal masking from key `n` on. Query
                `i` sees key `j` only if `j < n or j <= i`.
            dtype: as for `softmax`.
            key_mask: bool or int `[batch, k_len]`, positive for real keys and 0 for padding.

        Returns:
            The packed weights. They are all 0 for a fully masked query.
        """
        dtype = self.softmax_dtype if dtype is None else dtype
        return self._ops().masked_softmax(x, scale, dtype, autoregress_at_key, key_mask)

    @_untraced
    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Runs `blocksparse.attention` with this layout, which stores no scores.

        Args:
            q: dense queries, `[batch, q_len, heads * size]`.
            k: dense keys, `[batch, k_len, heads * size]`.
            v: dense values, `[batch, k_len, heads * value_size]`.
            options: the keyword arguments of `blocksparse.attention`.

        Returns:
            Dense `[batch, q_len, heads * value_size]`. With `return_lse`, a pair of that and the
            log-sum-exp.
        """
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
        """Unpacks `x` to `[batch, heads, q_len, k_len]`, with 0 outside the live blocks."""
        from blocksparse._chain.tensorflow import packing

        return packing.to_dense(self.layout, self.heads, x)

    @_untraced
    def from_dense(self, x: Tensor) -> Tensor:
        """Packs the live blocks of `x`, which is `[batch, heads, q_len, k_len]`."""
        from blocksparse._chain.tensorflow import packing

        return packing.from_dense(self.layout, self.heads, x)

    def _in_numpy(self) -> _reference.Reference:
        return _reference.Reference(self.layout, self.heads)

    def nt_test(self, A: Any, B: Any) -> np.ndarray:
        """A NumPy reference for `nt_op`."""
        return self._in_numpy().nt(A, B)

    def nn_test(self, A: Any, B: Any) -> np.ndarray:
        """A NumPy reference for `nn_op`."""
        return self._in_numpy().nn(A, B)

    def tn_test(self, A: Any, B: Any) -> np.ndarray:
        """A NumPy reference for `tn_op`."""
        return self._in_numpy().tn(A, B)

    def masked_softmax_test(
        self, x: Any, scale: float = 1.0, autoregress_at_key: int | None = None
    ) -> np.ndarray:
        """A NumPy reference for `masked_softmax`."""
        return self._in_numpy().softmax(x, scale, autoregress_at_key)

    def masked_softmax_grad_test(self, dy: Any, y: Any, scale: float = 1.0) -> np.ndarray:
        """A NumPy reference for the gradient of either softmax with respect to the scores.

        `y` is the softmax's packed output, and `dy` is the gradient with respect to `y`.
        """
        return self._in_numpy().softmax_grad(dy, y, scale)
