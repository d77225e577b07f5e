"""Arranges panels, in a figure of a paper's width or in the caller's axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from blocksparse._draw import literal
from blocksparse._draw.panel import POINTS, Panel, draw

_COLUMN, _PAGE = 3.25, 6.75  # inches
_ACROSS = 4  # panels that fit a page
_TITLE = POINTS + 1
Rows = list[list[Panel]]


class PaperFigure(Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Embeds TrueType fonts, since publishers refuse the default, Type 3."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)


def _rows(groups: Sequence[Sequence[Panel]]) -> Rows:
    """Each group starts a row, unless all are single panels."""
    if all(len(group) == 1 for group in groups):
        groups = [[panel for (panel,) in groups]]
    longest = max(map(len, groups))
    down = -(-longest // max(_ACROSS, math.isqrt(longest)))
    across = -(-longest // down)
    return [list(group[n : n + across]) for group in groups for n in range(0, len(group), across)]


def _labels_rows(row: list[Panel], column: int) -> bool:
    return column == 0 or not row[column].shares_rows_with(row[column - 1])


def _heading_points(row: list[Panel]) -> float:
    return 6 + 1.25 * POINTS * max(len(panel.heading.splitlines()) for panel in row)


def new_figure(
    groups: Sequence[Sequence[Panel]], title: str | None, managed: bool, footer: float = 0
) -> Figure:
    """A `managed` figure is known to pyplot, so that `plt.show()` shows it. `footer` is inches."""
    rows = _rows(groups)
    across = max(map(len, rows))
    alone = across == len(rows) == 1
    if alone and title is not None:
        rows = [[replace(rows[0][0], heading=title)]]
    width = _COLUMN if across == 1 else _PAGE * max(1, across / _ACROSS)
    labelled = sum(
        any(n < len(row) and _labels_rows(row, n) for row in rows) for n in range(across)
    )
    side = (width - 0.12 - 0.38 * labelled) / across - 0.18
    heights = [side * min(1, max(panel.aspect for panel in row)) for row in rows]
    margins = sum(0.42 + _heading_points(row) / 72 for row in rows) + footer
    margins += 0.22 * len(title.splitlines()) if title and not alone else 0
    options: dict[str, Any] = {
        "figsize": (width, sum(heights) + margins),
        "layout": ConstrainedLayoutEngine(w_pad=0.06),
    }
    if managed:
        import matplotlib.pyplot as plt

    figure = plt.figure(FigureClass=PaperFigure, **options) if managed else PaperFigure(**options)
    places = figure.add_gridspec(len(rows), across, height_ratios=heights)
    for down, row in enumerate(rows):
        for column, panel in enumerate(row):
            ax = figure.add_subplot(places[down, column], anchor="N")
            draw(ax, panel, _labels_rows(row, column), _TITLE if alone and title else POINTS)
    if title and not alone:
        figure.suptitle(literal.escaped(title), fontsize=_TITLE, wrap=True, **literal.OPTIONS)
    return figure


@dataclass(frozen=True)
class _Inset:
    """Places a panel within an Axes as it is drawn, since labels need points and not shares."""

    parent: Axes
    place: tuple[int, int]  # column, and row from the bottom
    counts: tuple[int, int]
    gaps: tuple[float, float]  # points
    heading: float

    def __call__(self, *_: Any) -> Bbox:
        figure: Any = self.parent.figure
        point, counts = figure.dpi / 72, np.array(self.counts)
        room = np.subtract(self.parent.bbox.size, (0, self.heading * point))
        gaps = np.array(self.gaps) * point
        size = np.maximum((room + gaps) / counts - gaps, 1)
        corner = self.parent.bbox.p0 + (size + gaps) * self.place
        return Bbox([corner, corner + size]).transformed(figure.transSubfigure.inverted())


def divide(parent: Axes, groups: Sequence[Sequence[Panel]], title: str | None) -> None:
    rows = _rows(groups)
    labelled = any(_labels_rows(row, n) for row in rows for n in range(1, len(row)))
    heading = max(map(_heading_points, rows))
    counts, gaps = (max(map(len, rows)), len(rows)), (46 if labelled else 18, heading + 28)
    parent.set_axis_off()
    if title:
        parent.set_title(literal.escaped(title), fontsize=_TITLE, **literal.OPTIONS)
    for down, row in enumerate(rows):
        for column, panel in enumerate(row):
            ax = parent.inset_axes((0, 0, 1, 1))
            ax.set_axes_locator(
                _Inset(parent, (column, len(rows) - 1 - down), counts, gaps, heading)
            )
            draw(ax, panel, _labels_rows(row, column))


def fill(axes: Sequence[Axes], panels: Sequence[Panel], title: str | None) -> None:
    """The title goes above the first panel, since the figure may hold other things."""
    first, *others = panels
    if title is not None:
        lines = (title, first.heading) if others else (title,)
        first = replace(first, heading="\n".join(filter(None, lines)))
    draw(axes[0], first, points=_TITLE if title and not others else POINTS)
    for n, panel in enumerate(others, 1):
        ax, before = axes[n], axes[n - 1]
        beside = ax.figure is before.figure and np.allclose(
            *(one.get_position(original=True).intervaly for one in (ax, before))
        )
        draw(ax, panel, not (beside and panel.shares_rows_with(panels[n - 1])))
