"""A layout's plain form: its live blocks with the tokens in their own order."""

from collections.abc import Callable

from blocksparse._checks import TooManyBlocks
from blocksparse._structure.structure import Grid, Structure

_NO_PLAIN_FORM = (
    "this layout has too many live blocks in the plain order, so it can be used only reordered, by "
    "the fused op; offsets, packing, pages, a mask, a bias over several passes, the Keras layer, "
    "partition, the three-op chain and pictures need the plain order"
)


class Plain:
    """A reordered layout seldom needs it, and it may be too large where the passes are not."""

    def __init__(self, grid: Grid, build: Callable[[], Structure] | None) -> None:
        """`build` runs on first use. It is None if the form is known to be too large."""
        self.grid, self._build = grid, build
        self._structure: Structure | None = None
        self.excess: str | None = None  # what `build` said of its size

    @classmethod
    def of(cls, structure: Structure) -> "Plain":
        return cls(structure.grid, lambda: structure)

    def if_it_fits(self) -> Structure | None:
        if (build := self._build) is not None:
            try:
                self._structure = build()
            except TooManyBlocks as error:
                self.excess = str(error)
            self._build = None
        return self._structure

    def required(self) -> Structure:
        if (structure := self.if_it_fits()) is None:
            raise ValueError(_NO_PLAIN_FORM)
        return structure
