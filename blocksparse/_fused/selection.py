"""`Selection`: key blocks that are chosen at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from blocksparse import _checks
from blocksparse._backends.interface import Tensor
from blocksparse._kernels import FORMAT_VERSION

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Settings = tuple[int, bool, bool]  # block_size, causal, per_query


class Selection:
    """The key blocks that each query attends to. Pass it to `attention` in place of a layout.

    `top_blocks` makes one from the queries and keys; use this constructor for ids of your own. A
    selection is cheap and immutable, and may be made inside a traced function or passed to one.

    Args:
        blocks: block ids, int `[batch or 1, rows, heads or kv_heads or 1, count]`. Key `j` is in
            block `j // block_size`. Ids may come in any order and may repeat. Ids that are negative
            or past the last key are ignored.
        block_size: 8, 16, 32 or 64.
        causal: also hides the keys after each query.
        per_query: if True, `blocks` has one row per query. If False, it has one row per group of
            `block_size` queries.
    """

    __module__ = "blocksparse"  # the name that pickles and exported programs store
    # The q_offset and q_bounds that `top_blocks` was given, for `plot` alone. They are no leaves,
    # so they do not leave a traced function.
    _places = dict[str, Tensor]()  # noqa: RUF012 (pdoc cannot resolve an annotation here)

    def __init__(
        self, blocks: Tensor, block_size: int, *, causal: bool = False, per_query: bool = False
    ) -> None:
        if isinstance(blocks, (list, tuple)):  # or each id would be a leaf to a tracer
            blocks = _as_array(blocks)
        if not hasattr(blocks, "shape") or isinstance(blocks, np.generic):
            raise TypeError(f"blocks must be a tensor of integers, got {type(blocks).__name__}")
        self._blocks = blocks
        self._settings = checked_settings(block_size, causal, per_query)

    @property
    def blocks(self) -> Tensor:
        """The ids of the chosen key blocks."""
        return self._blocks

    @property
    def block_size(self) -> int:
        """The number of keys in a block."""
        return self._settings[0]

    @property
    def causal(self) -> bool:
        """Whether keys after a query are hidden from it, in the chosen blocks too."""
        return self._settings[1]

    @property
    def per_query(self) -> bool:
        """Whether `blocks` has a row for each query, and not for each block of queries."""
        return self._settings[2]

    def plot(
        self,
        ax: Axes | None = None,
        *,
        sample: int = 0,
        head: int = 0,
        title: str | None = None,
        q_offset: int | None = None,
    ) -> Figure:
        """Draws the chosen blocks of one sample and head.

        Args:
            ax: the Matplotlib Axes to draw in. By default, a new figure is made.
            sample: an index into the first axis of `blocks`, or into the packed sequences if
                `top_blocks` was given `cu_seqlens`.
            head: an index into the third axis of `blocks`.
            title: plain text to show above the plot.
            q_offset: the position of the first query. The default is the one that `top_blocks` was
                given, or else assumes that each causal row's last block is the query's own.

        Returns:
            The Matplotlib figure.
        """
        from blocksparse._draw.selection import plot_selection

        ids = _checks.real_array("blocks", self._blocks)
        if ids.dtype.kind not in "iu":
            raise TypeError(f"blocks must have an integer type, got {ids.dtype}")
        if ids.ndim != 4 or 0 in ids.shape[::2]:
            raise ValueError(
                "blocks must have shape [batch, rows, heads, count], with a sample and a head to "
                f"draw, got {list(ids.shape)}"
            )
        head = _checks.whole_number("head", head, -ids.shape[2], ids.shape[2] - 1)
        places = {name: _checks.real_array(name, x).reshape(-1) for name, x in self._places.items()}
        bounds, offsets = places.get("q_bounds"), places.get("q_offset")
        samples = list(ids) if bounds is None else np.split(ids[0], bounds)[1:-1]
        sample = _checks.whole_number("sample", sample, -len(samples), len(samples) - 1)
        if q_offset is not None:
            q_offset = _checks.whole_number("q_offset", q_offset, -(2**63), _checks.MAX_LENGTH - 1)
        elif offsets is not None:
            q_offset = int(offsets[sample % len(offsets)])
        return plot_selection(
            samples[sample][:, head], *self._settings, ax, title=title, q_offset=q_offset
        )

    def __repr__(self) -> str:
        shape = getattr(self._blocks, "shape", None)
        blocks = repr(self._blocks) if shape is None else f"<blocks of shape {shape}>"
        return (
            f"Selection({blocks}, {self.block_size}, causal={self.causal}, "
            f"per_query={self.per_query})"
        )

    # TensorFlow's protocol for nested structures. selection_trees.py lends it to the others.

    def __tf_flatten__(self) -> tuple[Settings, tuple[Any]]:
        return self._settings, (self._blocks,)

    @classmethod
    def __tf_unflatten__(cls, settings: Settings, leaves: Any) -> Selection:
        """With no checks, since a framework may put anything in the place of a leaf."""
        selection = object.__new__(cls)
        (selection._blocks,), selection._settings = leaves, settings
        return selection


def _as_array(blocks: Any) -> np.ndarray:
    blocks = _checks.without_numpy_masks("blocks", blocks)
    try:
        return np.asarray(blocks)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"blocks must be a rectangular list of numbers, or one tensor: {error}"
        ) from None


def checked_settings(block_size: Any, causal: Any, per_query: Any) -> Settings:
    return (
        _checks.block_size_of(block_size),
        _checks.flag("causal", causal),
        _checks.flag("per_query", per_query),
    )


def as_attributes(settings: Settings) -> dict[str, int]:
    """Those that all the ops of selections have."""
    block_size, causal, per_query = settings
    return {
        "version": FORMAT_VERSION,
        "block_size": block_size,
        "causal": 1 if causal else 0,
        "per_query": 1 if per_query else 0,
    }
