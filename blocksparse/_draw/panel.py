"""One panel: an image over two axes of positions, with a heading and ticks that fit its size."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, Locator

from blocksparse._draw import literal, shading
from blocksparse._draw.pixels import Paint, PaintedImage
from blocksparse._structure.structure import Structure

POINTS = 8  # of all text but a title
_MARGIN = 2  # points between the image and its frame, which would cover the first keys


@dataclass(frozen=True)
class Panel:
    shape: tuple[int, int]
    paint: Paint
    heading: str
    labels: tuple[str, str] = ("query", "key")  # down and across; "" for an axis with no ticks
    ring: tuple[int, int] | None = None  # a position to point out
    colours: Mapping[str, Any] = field(default_factory=dict)  # `norm` and `cmap`, for numbers

    @property
    def aspect(self) -> float:
        """Height over width. Positions are square unless the panel would be a sliver."""
        return float(np.clip(self.shape[0] / self.shape[1], 1 / 4, 4))

    def shares_rows_with(self, other: "Panel") -> bool:
        return (self.shape, self.labels[0]) == (other.shape, other.labels[0])


def head_panel(structure: Structure, head: int, style: str, heading: str, **more: Any) -> Panel:
    shape = structure.grid.q_len, structure.grid.k_len
    return Panel(shape, partial(shading.paint, structure, head, style), heading, **more)


def _position(value: float, _: Any = None, longest: int = 0) -> str:
    for unit, letter in ((2**20, "M"), (2**10, "K")):
        if value and max(value, longest) >= 8192 and value % unit == 0:
            return f"{value / unit:.0f}{letter}"
    return f"{value:.0f}"


class _PowersOfTwo(Locator):
    """At most five steps, and fewer where the labels would touch."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        across = axis.axis_name == "x"
        points = axis.axes.bbox.size[0 if across else 1] * 72 / axis.figure.dpi
        font, label = axis.majorTicks[0].label1.get_fontsize(), axis.get_major_formatter()
        step = 2 ** int(max(0, np.ceil(np.log2((high - low) / 5))))
        while True:
            ticks = np.arange(-(-max(low, 0) // step) * step, high + 0.5, step)
            digits = max((len(label(tick)) for tick in ticks), default=0)
            needed = font * (0.65 * digits + 0.8 if across else 1.8)
            if len(ticks) < 2 or step / (high - low) * points >= needed:
                return ticks
            step *= 2


class _Frame(Artist):
    def get_window_extent(self, renderer: Any = None) -> Any:
        ax: Any = self.axes
        return ax.bbox.padded(_MARGIN * ax.figure.dpi / 72)

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        if ax.axison and ax.get_frame_on():
            box, colour = self.get_window_extent(), ax.spines["left"].get_edgecolor()
            Rectangle(box.p0, box.width, box.height, fill=False, lw=0.5, ec=colour).draw(renderer)


class _HeadingFitter(Artist):
    """Draws nothing, but shrinks a heading that is wider than its panel's place."""

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._heading, self._points = ax.get_title(), float(ax.title.get_fontsize())
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        if not self._heading or ax.title.get_text() != self._heading:
            return
        locator = ax.get_axes_locator()
        place = locator(ax, renderer) if locator else ax.get_position(original=True)
        room = place.width * ax.figure.bbox.width + renderer.points_to_pixels(6)
        now = ax.title.get_fontsize()
        fitting = min(self._points, now * room / ax.title.get_window_extent(renderer).width)
        if fitting < now or fitting > min(1.1 * now, self._points - 1e-6):
            ax.title.set_fontsize(fitting)


def draw(ax: Axes, panel: Panel, label_rows: bool = True, points: float = POINTS) -> PaintedImage:
    """`points` is the size of the heading."""
    image = PaintedImage(ax, panel.shape, panel.paint, **panel.colours)
    ax.add_image(image)
    height, width = panel.shape
    ax.set(xlim=(0, width), ylim=(height, 0), aspect=panel.aspect * width / height)
    ax.grid(False)
    ax.spines[:].set_position(("outward", _MARGIN))
    ax.spines[:].set_visible(False)  # once moved outward, they do not meet
    ax.add_artist(_Frame()).set_clip_on(False)
    ax.tick_params(labelsize=POINTS - 1, length=2, width=0.5, pad=2, direction="out")
    ax.tick_params(labelleft=label_rows)
    for axis, length, label in zip((ax.yaxis, ax.xaxis), panel.shape, panel.labels, strict=True):
        axis.set_major_locator(_PowersOfTwo())
        axis.set_major_formatter(FuncFormatter(partial(_position, longest=length)))
        axis.set_label_text(label if label_rows or axis is ax.xaxis else "", fontsize=POINTS)
        axis.labelpad = 2
        if not label:
            axis.set_ticks([])
    heading = literal.escaped(panel.heading)
    ax.set_title(heading, loc="center", fontsize=points, pad=5, **literal.OPTIONS)
    ax.add_artist(_HeadingFitter(ax))
    if panel.ring is not None:
        row, column = panel.ring
        ax.plot(column + 0.5, row + 0.5, "o", ms=5, mfc="none", mec="#f5a623", clip_on=False)
    return image
