"""Draws the patterns that the gallery of docs/patterns.md names, and a selection."""

import re
import sys
from pathlib import Path

import numpy as np

from blocksparse import patterns
from blocksparse._draw.figures import png_of
from blocksparse._draw.selection import plot_selection

DOCS = Path(__file__).parent
ENTRY = re.compile(r"`(.+)`, at ([\d,]+) tokens and block (\d+)(, reordered)?\.\n\n!\[.*\]\((.+)\)")


def chosen_blocks(length: int, size: int) -> np.ndarray:
    """Ids [length, 4]: block 0, the query's own, and two whose scores drift from query to query."""
    steps = np.random.default_rng(0).standard_normal((length + 24, length // size)).cumsum(0)
    own = np.arange(length)[:, None] // size
    scores = np.where(np.arange(length // size) < own, steps[24:] - steps[:-24], -np.inf)
    return np.hstack([0 * own, own, 1 + scores[:, 1:].argsort()[:, -2:]])


def main(directory: Path) -> None:
    for text, length, size, reordered, file in ENTRY.findall((DOCS / "patterns.md").read_text()):
        layout = patterns.parse(text).layout(
            int(length.replace(",", "")), block_size=int(size), reorder=bool(reordered)
        )
        (directory / file).parent.mkdir(exist_ok=True)
        (directory / file).write_bytes(layout._repr_png_())
    figure = plot_selection(chosen_blocks(512, 16), 16, causal=True, per_query=True, managed=False)
    (directory / "pictures/selection.png").write_bytes(png_of(figure))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DOCS)
