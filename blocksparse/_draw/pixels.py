"""An image that is painted as it is drawn, for the pixels and the limits that it then has."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

_PER_INCH = 200  # about the finest pixels; a line of finer ones would vanish in print
_PER_INCH_IN_SVG = 96  # a browser's own; it shrinks an image by dropping pixels
_MAGNIFIED = 2.5  # pixels to a position, from which positions are drawn as they are


class Pixels(NamedTuple):
    """Along one axis: a `number` of equal pixels for the positions from `start` to `stop`."""

    start: int
    stop: int
    number: int
    exact: bool  # a pixel is a position, and will be magnified

    @property
    def span(self) -> float:
        return (self.stop - self.start) / self.number


Paint = Callable[[Pixels, Pixels], np.ndarray]  # rows and columns to what `imshow` takes


def _fit(
    limits: tuple[float, float], ends: np.ndarray, length: int, pitch: float, snap: bool
) -> tuple[Pixels, tuple[float, float]]:
    """An axis's pixels and their extent. `ends` are its `limits` on the device.

    With `snap` they start on a pixel of the device, which then need not repeat one of them.
    """
    start = min(max(math.floor(min(limits)), 0), length - 1)
    stop = max(min(math.ceil(max(limits)), length), start + 1)
    scale = (ends[1] - ends[0]) / (limits[1] - limits[0])
    if abs(scale) >= _MAGNIFIED * pitch:
        return Pixels(start, stop, stop - start, True), (start, stop)
    first, last = (ends[0] + scale * (n - limits[0]) for n in (start, stop))
    if snap:
        first = math.ceil(first) if scale > 0 else math.floor(first)
    number = max(1, int(abs(last - first) / pitch))
    if snap:
        last = first + math.copysign(number * pitch, scale)
    near, far = (limits[0] + (x - ends[0]) / scale for x in (first, last))
    return Pixels(start, stop, number, False), (near, far)


class PaintedImage(AxesImage):
    """It never has more pixels than the device, so that no resampling drops a line."""

    def __init__(self, ax: Axes, shape: tuple[int, int], paint: Paint, **style: Any) -> None:
        super().__init__(ax, interpolation="none", origin="upper", **style)
        self._lengths, self._paint = shape, paint
        self._painted: tuple[Pixels, Pixels] | None = None
        self.set_data(np.ma.masked_all((1, 1)))
        self.set_extent((0, shape[1], shape[0], 0))
        self.set_clip_path(ax.patch)

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        dpi, is_raster = renderer.points_to_pixels(72), not renderer.option_scale_image()
        is_svg = ax.figure.canvas.get_default_filetype() == "svg"
        pitch = dpi / (_PER_INCH_IN_SVG if is_svg else _PER_INCH)
        if is_raster:  # a whole number of its pixels, or ours would differ in width.
            pitch = max(1, round(pitch))
        height, width = self._lengths
        rows, (top, bottom) = _fit(ax.get_ylim(), ax.bbox.intervaly, height, pitch, is_raster)
        columns, (left, right) = _fit(ax.get_xlim(), ax.bbox.intervalx, width, pitch, is_raster)
        if (rows, columns) != self._painted:
            self.set_data(self._paint(rows, columns))
            self._painted = rows, columns
        if [left, right, bottom, top] != list(self.get_extent()):
            self.set_extent((left, right, bottom, top))
        super().draw(renderer)
