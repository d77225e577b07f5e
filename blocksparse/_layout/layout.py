"""`Layout`: which blocks are computed, and which of their positions are visible."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import scipy.sparse

from blocksparse._checks import MAX_HEADS, block_size_of, whole_number
from blocksparse._draw import text as _text_picture
from blocksparse._layout import files
from blocksparse._layout.partition import Partition
from blocksparse._structure import bits
from blocksparse._structure.from_arrays import MaskCallback, from_blocks, from_element_mask
from blocksparse._structure.passes import Orders, Pass, TokenGrid
from blocksparse._structure.plain import Plain
from blocksparse._structure.structure import Grid, Structure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_T = TypeVar("_T")

# For tracers that pass a string where they cannot pass an object. Equal layouts have one key,
# unless their passes differ.
BY_KEY: weakref.WeakValueDictionary[str, Layout] = weakref.WeakValueDictionary()
_registering = threading.Lock()


class Layout:
    """A block-sparse attention mask for one sequence length and block size.

    A layout records which blocks of the attention matrix are *live* (computed), and which
    query-key pairs in them are *visible* (not masked). It is immutable and hashable. The
    constructor takes one entry per block; see also `from_mask` and `patterns.Pattern.layout`.

    Two layouts are equal if they have the same block size, shape, live blocks and visible pairs,
    whether or not they are reordered. Layouts that fit the limit on live blocks only when reordered
    are equal if their passes are.

    Args:
        blocks: `[q_blocks, k_blocks]` for all heads, or `[heads, q_blocks, k_blocks]`, non-zero
            where a block is live. An array, a nested list or a SciPy sparse matrix.
        block_size: 8, 16, 32 or 64.
        mask_callback: `f(blk_shape, head_idx, qry_idx, key_idx, blk_idx)`, called once per live
            block, with indices that count blocks. It returns `[block_size, block_size]`, true where
            a pair is visible. By default, live blocks are fully visible.
    """

    __slots__ = (
        "__weakref__",
        "_derived",
        "_grid",
        "_key",
        "_lengths",
        "_listed",
        "_metadata",
        "_orders",
        "_passes",
        "_plain",
        "_token_grid",
    )

    def __init__(
        self, blocks: Any, block_size: int = 64, mask_callback: MaskCallback | None = None
    ) -> None:
        self._become(from_blocks("blocks", blocks, block_size_of(block_size), mask_callback), {})

    def _become(
        self,
        structure: Structure | Plain,
        metadata: Mapping[str, Any],
        passes: Sequence[Pass] = (),
        token_grid: TokenGrid | None = None,
        orders: Orders | None = None,
    ) -> None:
        """A pass is a layout too: `structure` is then over the slots of `orders`, if it has any."""
        self._plain = structure if isinstance(structure, Plain) else Plain.of(structure)
        self._metadata, self._token_grid, self._orders = metadata, token_grid, orders
        self._grid: Grid = structure.grid  # a tracer that reads it must not meet the arrays
        self._lengths = self.shape[1:] if orders is None else self._as_pass.lengths
        self._passes = tuple(Layout._of(x.structure, orders=x.orders) for x in passes)
        self._derived: dict[Hashable, Any] = {}
        keys = [one._key for one in self._passes]
        self._key: str = "-".join(["passes", *keys]) if keys else self._digest.hex()
        with _registering:
            listed = BY_KEY.setdefault(self._key, self)
        self._listed = None if listed is self else listed  # the entry must outlive its equals

    @property
    def _structure(self) -> Structure:
        """The plain form, which a reordered layout builds at this point."""
        return self._plain.required()

    @classmethod
    def from_mask(cls, mask: Any, block_size: int = 64) -> Layout:
        """Makes a layout from a dense attention mask.

        Args:
            mask: `[q_len, k_len]` or `[heads, q_len, k_len]`, of any lengths, non-zero where a
                query sees a key. For an additive mask, pass `mask == 0`.
            block_size: 8, 16, 32 or 64.

        Returns:
            A layout in which a block is live if any of its pairs is visible.
        """
        return cls._of(from_element_mask(mask, block_size_of(block_size)))

    @classmethod
    def load(cls, path: files.FilePath, block_size: int | None = None) -> Layout:
        """Reads a layout from a file, without unpickling anything.

        Args:
            path: a file from `save`, or a matrix of blocks from `numpy.save`, `numpy.savez` or
                `scipy.sparse.save_npz`.
            block_size: required for a matrix of blocks. For a file from `save`, it must match.

        Returns:
            The layout, with any saved `metadata`.

        Raises:
            ValueError: the file is damaged, of another kind, or in a newer format.
        """
        return cls._of(*files.load(path, block_size))

    def save(self, path: files.FilePath, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes the layout to an `.npz` file. If saving fails, an existing file is left intact.

        Args:
            path: where to write. No extension is added.
            metadata: a mapping from names to strings, bytes or arrays, up to 1 GiB in all. By
                default, the layout's own metadata is saved.
        """
        contents = self._contents
        files.save(path, contents if metadata is None else contents._replace(metadata=metadata))

    @property
    def _contents(self) -> files.Contents:
        if self._orders is not None:
            raise TypeError("a pass has no file of its own; store the layout that it belongs to")
        return files.Contents(self._plain, self._metadata, self._plan, self._token_grid)

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of the file that the layout was loaded from. It does not affect equality."""
        return {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in self._metadata.items()
        }

    @classmethod
    def _of(
        cls,
        structure: Structure | Plain,
        metadata: Mapping[str, Any] | None = None,
        passes: Sequence[Pass] = (),
        token_grid: TokenGrid | None = None,
        orders: Orders | None = None,
    ) -> Layout:
        """Pickles of the first release call this by name."""
        layout = cls.__new__(cls)
        layout._become(structure, metadata or {}, passes, token_grid, orders)
        return layout

    def _once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Keeps what follows from the layout. Threads that race all get the same value."""
        if key not in self._derived:
            self._derived.setdefault(key, make())
        return self._derived[key]

    @property
    def block_size(self) -> int:
        """The side of a block, in tokens: 8, 16, 32 or 64."""
        return self._grid.block_size

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(heads, q_len, k_len)`, with 1 head when all heads share the layout."""
        return self._grid.heads, self._grid.q_len, self._grid.k_len

    @property
    def density(self) -> float:
        """The fraction of blocks that are live."""
        grid = self._grid
        return len(self._structure.key_blocks) / (grid.heads * grid.q_blocks * grid.k_blocks)

    @property
    def num_visible(self) -> int:
        """The number of visible query-key pairs, summed over the layout's heads."""
        parts = (one._structure for one in self._passes or (self,))
        return self._once("num_visible", lambda: sum(int(x.visible_counts().sum()) for x in parts))

    @property
    def num_computed(self) -> int:
        """The number of scores that `attention` computes, summed over the layout's heads.

        It counts all pairs in live blocks, within the lengths. For a reordered layout, it counts
        the pairs of the passes, including their padding.
        """
        passes = self._passes or (self,)
        return self._once("num_computed", lambda: sum(x._as_pass.num_computed() for x in passes))

    @property
    def _as_pass(self) -> Pass:
        return Pass(self._structure, self._orders)

    @property
    def _plan(self) -> list[Pass]:
        return [x._as_pass for x in self._passes]

    def to_blocks(self) -> np.ndarray:
        """Returns a bool array `[heads, q_blocks, k_blocks]`, true where a block is live."""
        blocks = np.zeros((self._grid.heads, self._grid.q_blocks, self._grid.k_blocks), bool)
        blocks[self._structure.coordinates()] = True
        return blocks

    def to_mask(self) -> np.ndarray:
        """Returns the dense mask, bool `[heads, q_len, k_len]`, true where a query sees a key."""
        grid, size = self._grid, self.block_size
        words = np.zeros((grid.heads, grid.q_blocks, size, grid.k_blocks), bits.word_type(size))
        for _, at, piece in self._structure.words():
            words[at.head, at.query, :, at.key] = piece
        mask = bits.unpack(words).reshape(grid.heads, grid.q_blocks * size, -1)
        return np.ascontiguousarray(mask[:, : grid.q_len, : grid.k_len])

    def to_scipy(self, head: int = 0) -> scipy.sparse.csr_array:
        """Returns the live blocks of head `head`, as a bool CSR array `[q_blocks, k_blocks]`."""
        grid = self._grid
        first_row = self._own_head(head) * grid.q_blocks
        starts = self._structure.row_starts[first_row : first_row + grid.q_blocks + 1]
        keys = self._structure.key_blocks[starts[0] : starts[-1]].copy()
        return scipy.sparse.csr_array(
            (np.ones(len(keys), bool), keys, starts - starts[0]), (grid.q_blocks, grid.k_blocks)
        )

    def partition(self, count: int) -> Partition:
        """Splits the sequence over devices, balancing their work and exchanging few keys.

        The layout must be square, and its length a multiple of `count * block_size`.

        Args:
            count: the number of devices.

        Returns:
            A `Partition` for `sharded_attention`.
        """
        return Partition(self, count)

    def _own_head(self, head: int) -> int:
        """The head of the layout that serves the attention head `head`."""
        shared = self._grid.heads == 1
        head = whole_number("head", head, 0, MAX_HEADS if shared else self._grid.heads - 1)
        return 0 if shared else head

    @property
    def _digest(self) -> bytes:
        return self._once("digest", self._as_pass.digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        if self._key == other._key:
            return True
        if not (self._passes or other._passes) or self._summary != other._summary:
            return False
        fit = all(x._plain.if_it_fits() is not None for x in (self, other))
        return fit and self._digest == other._digest

    @property
    def _summary(self) -> tuple[Grid, int]:
        """What equal layouts have in common, and can tell without their plain form."""
        return self._grid, self.num_visible

    def __hash__(self) -> int:
        return hash(self._summary)

    def __getstate__(self) -> bytes:
        """The layout's file, which has a version, so a pickle outlives our private classes."""
        file = BytesIO()
        files.write(file, self._contents)
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._become(*files.read(BytesIO(state), None))

    def __copy__(self) -> Layout:
        return self._of(self._plain, self._metadata, self._plan, self._token_grid, self._orders)

    def __deepcopy__(self, memo: object) -> Layout:
        return self.__copy__()  # nothing in it can change

    def plot(self, ax: Any = None, *, title: str | None = None, style: str = "blocks") -> Figure:
        """Draws the layout, with a panel for each distinct head and each reordered pass.

        Args:
            ax: one Matplotlib Axes, which is divided among the panels, or a list with one per
                distinct head or per panel. By default, a new figure is made.
            title: plain text to show above the panels.
            style: "blocks" distinguishes full, partly masked and skipped blocks. "mask" draws only
                the visible pairs, in one colour.

        Returns:
            The Matplotlib figure.
        """
        return self._figure(ax, title, style)

    def _figure(
        self, ax: Any = None, title: str | None = None, style: str = "blocks", managed: bool = True
    ) -> Figure:
        from blocksparse._draw.figures import plot_layout

        passes = [(one._structure, one._orders is not None) for one in self._passes]
        return plot_layout(
            self._structure,
            ax,
            managed,
            title=title,
            style=style,
            passes=passes,
            token_grid=self._token_grid,
        )

    def _repr_png_(self) -> bytes | None:
        from blocksparse._draw.figures import png_of

        return None if self._plain.if_it_fits() is None else png_of(self._figure(managed=False))

    def __str__(self) -> str:
        plain = self._plain.if_it_fits()
        return repr(self) if plain is None else _text_picture.draw(plain)

    def __repr__(self) -> str:
        size = f"passes={len(self._passes)}" if self._passes else f"density={self.density:.3g}"
        return f"Layout(shape={self.shape}, block_size={self.block_size}, {size})"


Layout.__module__ = "blocksparse"  # where a pickle will look for it
