"""The three matmuls and the softmaxes in NumPy: summed in float64, returned in float32."""

from typing import Any

import numpy as np

from blocksparse._chain.tables import mask_words, tables_of
from blocksparse._checks import MAX_LENGTH, without_numpy_masks
from blocksparse._layout import Layout
from blocksparse._structure import bits

_QUERIES, _KEYS = 0, 1


class Reference:
    def __init__(self, layout: Layout, heads: int) -> None:
        tables, self._layout, self._size = tables_of(layout), layout, layout.block_size
        self._packed_shape = (heads, tables.nt_lut.shape[1], self._size, self._size)
        # Every live block of every head: its id, and its block on each axis.
        self._head, self._id = np.nonzero(np.broadcast_to(tables.used, self._packed_shape[:2]))
        self._lut_head = self._head % layout.shape[0]
        self._block = tables.nt_lut[self._lut_head, self._id].T
        self._lines = (layout._grid.q_blocks, layout._grid.k_blocks)

    def nt(self, a: Any, b: Any) -> np.ndarray:
        a, b = self._dense("A", a, _QUERIES), self._dense("B", b, _KEYS)
        if a.shape != b.shape:
            raise ValueError("A and B must have the same batch and the same last dimension")
        return self._to_packed(a @ b.swapaxes(2, 3))

    def nn(self, a: Any, b: Any) -> np.ndarray:
        return self._product(self._packed("A", a), self._dense("B", b, _KEYS), _QUERIES)

    def tn(self, a: Any, b: Any) -> np.ndarray:
        a = self._packed("A", a).swapaxes(2, 3)
        return self._product(a, self._dense("B", b, _QUERIES), _KEYS)

    def softmax(self, x: Any, scale: float, autoregress_at_key: int | None) -> np.ndarray:
        visible = bits.unpack(mask_words(self._layout)[self._lut_head, self._id])
        if autoregress_at_key is not None:
            i, j = self._positions()
            visible &= (j < min(autoregress_at_key, MAX_LENGTH)) | (j <= i)
        scores = np.where(visible, self._packed("x", x) * scale, -np.inf)
        top = self._over_rows(np.maximum, scores, np.finfo(float).min)
        weights = np.exp(scores - top)
        total = self._over_rows(np.add, weights, 0.0)
        return self._to_packed(np.where(visible, weights / np.maximum(total, 1), 0))

    def softmax_grad(self, dy: Any, y: Any, scale: float) -> np.ndarray:
        dy, y = self._packed("dy", dy), self._packed("y", y)
        if dy.shape != y.shape:
            raise ValueError(f"dy and y must have the same batch, got {len(dy)} and {len(y)}")
        dy = np.where(y == 0, 0, dy)
        return self._to_packed(scale * y * (dy - self._over_rows(np.add, y * dy, 0.0)))

    def _positions(self) -> tuple[np.ndarray, np.ndarray]:
        i, j = self._block[..., None] * self._size + np.arange(self._size)
        return i[:, :, None], j[:, None, :]

    def _dense(self, name: str, x: Any, axis: int) -> np.ndarray:
        """[batch, length, heads * size] to [batch, live, b, size]."""
        x = np.asarray(without_numpy_masks(name, x), float)
        heads, length = self._packed_shape[0], self._layout.shape[1 + axis]
        if x.ndim != 3 or x.shape[1] != length or x.shape[2] % heads:
            raise ValueError(
                f"{name} must have shape [batch, {length}, {heads} * size], got {list(x.shape)}"
            )
        x = np.pad(x, [(0, 0), (0, -length % self._size), (0, 0)])
        x = x.reshape(len(x), self._lines[axis], self._size, heads, x.shape[2] // heads)
        return x.transpose(0, 3, 1, 2, 4)[:, self._head, self._block[axis]]

    def _packed(self, name: str, x: Any) -> np.ndarray:
        """[batch, heads, blocks, b, b] to [batch, live, b, b], with 0 past the lengths."""
        x = np.asarray(without_numpy_masks(name, x), float)
        if x.shape[1:] != self._packed_shape:
            expected = ", ".join(map(str, self._packed_shape))
            raise ValueError(f"{name} must have shape [batch, {expected}], got {list(x.shape)}")
        (i, j), (_, q_len, k_len) = self._positions(), self._layout.shape
        return np.where((i < q_len) & (j < k_len), x[:, self._head, self._id], 0)

    def _to_packed(self, live: np.ndarray) -> np.ndarray:
        packed = np.zeros((len(live), *self._packed_shape), np.float32)
        packed[:, self._head, self._id] = live
        return packed

    def _over_lines(self, op: np.ufunc, live: np.ndarray, axis: int, start: float) -> np.ndarray:
        """[batch, live, ...] to [batch, heads, lines, ...]."""
        shape = (len(live), self._packed_shape[0], self._lines[axis], *live.shape[2:])
        lines = np.full(shape, start)
        op.at(np.moveaxis(lines, 0, 2), (self._head, self._block[axis]), np.moveaxis(live, 0, 1))
        return lines

    def _over_rows(self, op: np.ufunc, live: np.ndarray, start: float) -> np.ndarray:
        rows = self._over_lines(op, op.reduce(live, axis=3, keepdims=True), _QUERIES, start)
        return rows[:, self._head, self._block[_QUERIES]]

    def _product(self, a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
        if len(a) != len(b):
            raise ValueError(f"A and B must have the same batch, got {len(a)} and {len(b)}")
        lines = self._over_lines(np.add, a @ b, axis, 0.0).transpose(0, 2, 3, 1, 4)
        batch, count, size, heads, width = lines.shape
        dense = lines.reshape(batch, count * size, heads * width)
        return dense[:, : self._layout.shape[1 + axis]].astype(np.float32)
