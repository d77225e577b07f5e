"""An image that is painted as it is drawn, for the pixels and the limits that it then has."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

_PER_INCH = 200  # about the finest pixels; a line of finer ones would vanish in print
_MAGNIFIED = 2.5  # pixels to a position, from which positions are drawn as they are


class Pixels(NamedTuple):
    """Along one axis: `count` equal pixels for the positions from `start` to `stop`."""

    start: int
    stop: int
    count: int  # type: ignore[assignment]
    exact: bool  # a pixel is a position, and will be magnified

    @property
    def span(self) -> float:
        return (self.stop - self.start) / self.count


Paint = Callable[[Pixels, Pixels], np.ndarray]  # rows and columns to what `imshow` takes


def _pixels(limits: tuple[float, float], length: int, room: float) -> Pixels:
    low, high = sorted(limits)
    start = min(max(math.floor(low), 0), length - 1)
    stop = max(min(math.ceil(high), length), start + 1)
    each = room / (high - low)
    if each >= _MAGNIFIED:
        return Pixels(start, stop, stop - start, True)
    return Pixels(start, stop, max(1, int(each * (stop - start))), False)


class PaintedImage(AxesImage):
    """It never has more pixels than the device, so that no resampling drops a line."""

    def __init__(self, ax: Axes, shape: tuple[int, int], paint: Paint, **style: Any) -> None:
        super().__init__(ax, interpolation="none", origin="upper", **style)
        self._lengths, self._paint = shape, paint
        self._painted: tuple[Pixels, ...] = tuple(Pixels(0, n, 0, False) for n in shape)
        self.set_data(np.ma.masked_all((1, 1)))
        self.set_clip_path(ax.patch)

    def get_extent(self) -> tuple[float, float, float, float]:
        rows, columns = self._painted
        return columns.start, columns.stop, rows.stop, rows.start

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        dpi = renderer.points_to_pixels(72)
        is_vector = renderer.option_scale_image()
        # On a raster device, a whole number of its pixels, or ours would differ in width.
        pitch = dpi / _PER_INCH if is_vector else max(1, round(dpi / _PER_INCH))
        wanted = (
            _pixels(ax.get_ylim(), self._lengths[0], ax.bbox.height / pitch),
            _pixels(ax.get_xlim(), self._lengths[1], ax.bbox.width / pitch),
        )
        if wanted != self._painted:
            self.set_data(self._paint(*wanted))
            self._painted = wanted
        super().draw(renderer)
