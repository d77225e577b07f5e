"""The figure of a layout: which panels it has, and what they say."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from blocksparse._draw import page, shading
from blocksparse._draw.heads import distinct_heads
from blocksparse._draw.panel import POINTS, Panel, head_panel
from blocksparse._draw.query_view import query_panels
from blocksparse._structure.passes import TokenGrid
from blocksparse._structure.structure import Structure

Pass = tuple[Structure, bool]  # and whether it has an order of its own
_LEGEND = {
    "visible, full block": shading.FULL_COLOUR,
    "visible, partial block": shading.PARTIAL_COLOUR,
    "computed, then masked": shading.HIDDEN_COLOUR,
    "skipped": "white",
}
_LEGEND_OF_VIEWS = {"keys of the circled query": shading.KEY_COLOUR}


def _live(structure: Structure, head: int) -> int:
    return int(np.diff(structure.head_starts)[head % structure.grid.heads])


def _head_panels(structure: Structure, head: int, name: str, passes: Sequence[Pass]) -> list[Panel]:
    """The head's blocks; and if it is reordered, those of each pass that serves it."""

    def panel(one: Structure, label: str, note: str, **more: Any) -> Panel:
        heading = "\n".join(filter(None, [", ".join(filter(None, [name, label])), note]))
        return head_panel(one, head % one.grid.heads, "blocks", heading, **more)

    def blocks(one: Structure) -> str:
        return f"{_live(one, head):,} block{'s' * (_live(one, head) != 1)}"

    own = [(one, ordered) for one, ordered in passes if _live(one, head)]
    if not any(ordered for _, ordered in own):
        share = _live(structure, head) / (structure.grid.q_blocks * structure.grid.k_blocks)
        return [panel(structure, "", f"{100 * share:.3g}% of blocks live")]
    panels = [panel(structure, "before", blocks(structure))]
    for n, (one, ordered) in enumerate(own, 1):
        label = "after" if len(own) == 1 else f"after: pass {n}"
        labels = ("query, reordered", "key, reordered") if ordered else ("query", "key")
        panels.append(panel(one, label, blocks(one), labels=labels))
    return panels


def _draw_in(
    ax: Any, matrices: list[list[Panel]], groups: list[list[Panel]], title: str | None
) -> Figure:
    """`groups` are each head's `matrices` and then its views of a grid, which need more axes."""
    given = list(np.ravel(np.array(ax, object)))
    if not all(isinstance(one, Axes) for one in given):
        raise TypeError(f"ax must be a Matplotlib Axes or several, got {ax!r}")
    choices = [group[:1] for group in groups], matrices, groups
    by_count = {sum(map(len, one)): [panel for group in one for panel in group] for one in choices}
    if len(given) == 1 and sum(map(len, matrices)) > 1:
        page.divide(given[0], matrices, title)
    elif len(given) in by_count:
        page.fill(given, by_count[len(given)], title)
    else:
        everything = f", or {max(by_count)} for all panels" if len(by_count) > 1 else ""
        raise ValueError(
            f"ax must be one Axes, or {len(groups)} for the distinct heads{everything}, "
            f"got {len(given)}"
        )
    return given[0].figure.figure


def _check_title(title: Any) -> None:
    if not isinstance(title, str | None):
        raise TypeError(f"title must be a string or None, got {title!r}")


def plot_panel(panel: Panel, ax: Any, managed: bool, title: str | None) -> Figure:
    _check_title(title)
    if ax is None:
        return page.new_figure([[panel]], title, managed)
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be a Matplotlib Axes, got {ax!r}")
    return _draw_in(ax, [[panel]], [[panel]], title)


def plot_layout(
    structure: Structure,
    ax: Any = None,
    managed: bool = True,
    *,
    title: str | None = None,
    style: str = "blocks",
    passes: Sequence[Pass] = (),
    token_grid: TokenGrid | None = None,
) -> Figure:
    if not isinstance(style, str) or style not in ("blocks", "mask"):
        raise ValueError(f"style must be 'blocks' or 'mask', got {style!r}")
    _check_title(title)
    matrices, groups = [], []
    for head, name in distinct_heads(structure).items():
        if style == "mask":
            matrices.append([head_panel(structure, head, style, name)])
        else:
            matrices.append(_head_panels(structure, head, name, passes))
        views = query_panels(structure, head, token_grid) if token_grid else []
        groups.append(matrices[-1] + views)
    if ax is not None:
        return _draw_in(ax, matrices, groups, title)
    figure = page.new_figure(groups, title, managed, footer=0.4 * (style == "blocks"))
    if style == "blocks":
        has_views = sum(map(len, groups)) > sum(map(len, matrices))
        legend = _LEGEND | _LEGEND_OF_VIEWS if has_views else _LEGEND
        figure.legend(
            handles=[Patch(fc=x, ec="grey", lw=0.4, label=label) for label, x in legend.items()],
            loc="outside lower center",
            ncols=2 + has_views,
            frameon=False,
            fontsize=POINTS,
            handlelength=1,
            handletextpad=0.4,
            columnspacing=1.2,
        )
    return figure


def png_of(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return file.getvalue()
