"""What a comparison needs of a framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blocksparse._backends.numpy import default_threads
from blocksparse._fused.attention import attention
from blocksparse._fused.top_blocks import top_blocks
from blocksparse._layout import Layout
from blocksparse._measure import memory

Arrays = Sequence[np.ndarray]  # q, k, v and the output's gradient: [batch, length, heads, size]


class Steps(NamedTuple):
    """Each `steps_of` takes q, k, v, the output's gradient, and any further inputs of the call."""

    forward: Callable[[], Any]  # gives the output
    training: Callable[[], Any]  # gives the output, and the gradients of q, k and v


class Sparse(NamedTuple):
    """Our side of a comparison. The queries are the layout's last."""

    layout: Layout
    top_blocks: int | None = None  # chosen at each call, among the blocks of a dense layout
    causal: bool = False  # of that choice

    def attend(self, q: Any, k: Any, v: Any) -> Any:
        layout, skipped = self.layout, self.layout.shape[1] - q.shape[1]
        place: dict[str, Any] = {"q_offset": skipped} if skipped else {}
        if self.top_blocks is None:
            return attention(q, k, v, layout, **place)
        chosen = top_blocks(q, k, layout.block_size, self.top_blocks, causal=self.causal, **place)
        return attention(q, k, v, chosen, **place)


class Framework:
    name: str
    on_gpu = False
    stores_scores = True  # in its dense attention
    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)

    def tensors(self, arrays: Arrays) -> Sequence[Any]:
        raise NotImplementedError

    def sparse(self, sparse: Sparse, tensors: Sequence[Any]) -> Steps:
        raise NotImplementedError

    def dense_forms(self, arrays: Arrays, causal: bool) -> dict[str, Callable[[], Steps]]:
        """By name, the makers of each way that may be the fastest, on the axis order it likes."""
        return {}

    def threads(self) -> int:
        return default_threads()

    def wait(self) -> None:
        """Returns when the device has finished its work."""

    def memory_rise(self, run: Callable[[], object]) -> int | None:
        return memory.resident_rise(run)


def heads_first(arrays: Arrays, repeat_keys: bool = False) -> Arrays:
    """To [batch, heads, length, size]; with `repeat_keys`, k and v get a head for each of q's."""
    heads = arrays[0].shape[2]
    return [
        x.swapaxes(1, 2).repeat(heads // x.shape[2] if repeat_keys else 1, axis=1) for x in arrays
    ]
