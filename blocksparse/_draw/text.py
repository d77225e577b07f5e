"""Draws a layout in characters, to fit the terminal."""

import itertools
import shutil
import sys
import textwrap

import numpy as np

from blocksparse._draw.heads import distinct_heads
from blocksparse._draw.overview import Cells, shares
from blocksparse._structure.structure import Structure

_GAP, _NARROWEST = 3, 24  # characters between panels, and in one
_FEW = 0.1  # a share of a cell's positions


def _marks() -> list[str]:
    """For cells with no, few, some and all positions visible. Two characters are about square."""
    try:
        "·░▒█".encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return [". ", "::", "++", "##"]
    return ["· ", "░░", "▒▒", "██"]


def draw(structure: Structure) -> str:
    grid, heads, marks = structure.grid, distinct_heads(structure), _marks()
    columns, lines = shutil.get_terminal_size()
    across = max(1, min(len(heads), (columns + _GAP) // (_NARROWEST + _GAP)))
    room = (columns + _GAP) // across - _GAP
    height = max(8, (lines - 9) // -(-len(heads) // across) - 1)
    span = max(-(-grid.q_blocks // height), -(-grid.k_blocks // max(1, room // 2)))
    cells = [Cells(0, length, span * grid.block_size) for length in (grid.q_len, grid.k_len)]
    panels = []
    for head, title in heads.items():
        live, visible, _ = shares(structure, head, *cells)
        kinds = (live > 0).astype(int) + (visible >= _FEW) + (visible == 1)
        rows = ["".join(row) for row in np.array(marks)[kinds]]
        panels.append([title[:room], *rows] if len(heads) > 1 else rows)
    width = max(len(line) for line in itertools.chain(*panels)) + _GAP
    picture = [
        "".join(line.ljust(width) for line in side_by_side).rstrip()
        for first in range(0, len(panels), across)
        for side_by_side in zip(*panels[first : first + across], strict=True)
    ]
    cell = "one block" if span == 1 else f"{span:,} x {span:,} blocks"
    caption = (
        f"{grid.q_len:,} queries (down) x {grid.k_len:,} keys, in blocks of {grid.block_size}",
        f"{marks[3]} full, {marks[2]} partial, {marks[1]} under {_FEW:.0%} visible; "
        f"a cell is {cell}",
    )
    return "\n".join(
        [*picture, *(line for text in caption for line in textwrap.wrap(text, columns))]
    )
