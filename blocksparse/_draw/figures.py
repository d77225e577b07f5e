"""Matplotlib pictures of layouts and of attention weights."""

import io
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from blocksparse._draw.overview import cells, distinct_heads
from blocksparse._structure import bits
from blocksparse._structure.structure import FULL, Grid, Structure

_FULL, _PARTIAL, _HIDDEN = (np.array(to_rgb(c)) for c in ("#1f4e8c", "#e07b1a", "#fbe3c8"))
_FINEST = 1024  # positions up to which each one is drawn
_CELLS = 256  # at most, along an axis: fewer than a panel's pixels, so that no thin line is lost
_INCHES = 3.9


def _panels(count: int, grid: Grid, managed: bool) -> tuple[Figure, list[Axes]]:
    """A `managed` figure is known to pyplot, so that `plt.show()` shows it."""
    across = min(count, max(4, math.isqrt(count)))
    down = -(-count // across)
    height = _INCHES * np.clip(grid.q_len / grid.k_len, 1 / 4, 1) + 0.6
    options: dict[str, Any] = {
        "figsize": ((_INCHES + 0.5) * across + 0.4, height * down + 0.5),
        "layout": "constrained",
    }
    if managed:
        import matplotlib.pyplot as plt

    figure = plt.figure(**options) if managed else Figure(**options)
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _position(value: float, _: Any) -> str:
    for unit, letter in ((2**20, "M"), (2**10, "K")):
        if value >= 8192 and value % unit == 0:
            return f"{value / unit:.0f}{letter}"
    return f"{value:.0f}"


def _show(ax: Axes, grid: Grid, image: np.ndarray, cell: int, title: str, **style: Any) -> Any:
    """`cell` is the number of positions along a pixel of `image`."""
    square = 1 / 4 <= grid.q_len / grid.k_len <= 4
    drawn = ax.imshow(
        image,
        extent=(0, image.shape[1] * cell, image.shape[0] * cell, 0),
        interpolation="nearest" if max(image.shape) <= _CELLS else "antialiased",
        aspect="equal" if square else "auto",
        **style,
    )
    ax.set(xlim=(0, grid.k_len), ylim=(grid.q_len, 0), xlabel="key", ylabel="query")
    ax.spines[:].set_position(("outward", 3))  # or they would cover the first keys
    ax.set_title(title, fontsize="medium")
    for axis, length in ((ax.xaxis, grid.k_len), (ax.yaxis, grid.q_len)):
        if length < 8:
            axis.set_major_locator(MaxNLocator(integer=True))
        else:
            axis.set_ticks(np.arange(0, length + 1, 2 ** (length.bit_length() - 3)))
        axis.set_major_formatter(FuncFormatter(_position))
    return drawn


def _positions_image(structure: Structure, head: int) -> np.ndarray:
    grid, size = structure.grid, structure.grid.block_size
    image = np.ones((grid.q_blocks, size, grid.k_blocks, size, 3))
    for which, at, words in structure.words():
        own = at.head == head
        colour = np.where((structure.mask_ids[which][own] == FULL)[:, None], _FULL, _PARTIAL)
        visible = bits.unpack(words[own])[..., None]
        image[at.query[own], :, at.key[own]] = np.where(visible, colour[:, None, None], _HIDDEN)
    return image.reshape(grid.q_blocks * size, grid.k_blocks * size, 3)


def _cells_image(structure: Structure, head: int) -> tuple[np.ndarray, int]:
    found = cells(structure, head, _CELLS, _CELLS)
    colour = np.where(found.mostly_full[..., None], _FULL, _PARTIAL)
    # A cell with one live block in a million must still be seen.
    strength = np.where(found.live > 0, 0.55 + 0.45 * found.live, 0)[..., None]
    return 1 - strength * (1 - colour), found.span * structure.grid.block_size


def _split(ax: Any, count: int) -> list[Axes]:
    given = list(np.ravel(np.array(ax, object)))
    if not all(isinstance(one, Axes) for one in given):
        raise TypeError(f"ax must be a Matplotlib Axes or several, got {ax!r}")
    if len(given) == count:
        return given
    if len(given) != 1:
        raise ValueError(
            f"ax must be one Axes, or {count} for the distinct heads, got {len(given)}"
        )
    given[0].set_axis_off()
    return [given[0].inset_axes((n / count, 0, 0.75 / count, 1)) for n in range(count)]


def plot_layout(structure: Structure, ax: Any = None, managed: bool = True, **_: Any) -> Figure:
    grid, heads = structure.grid, distinct_heads(structure)
    axes = _panels(len(heads), grid, managed)[1] if ax is None else _split(ax, len(heads))
    fine = max(grid.q_len, grid.k_len) <= _FINEST
    for panel, (head, title) in zip(axes, heads.items(), strict=True):
        image, cell = (
            (_positions_image(structure, head), 1) if fine else _cells_image(structure, head)
        )
        share = np.diff(structure.head_starts)[head] / (grid.q_blocks * grid.k_blocks)
        note = f"\none cell is {cell:,} positions wide" if cell > grid.block_size else ""
        _show(panel, grid, image, cell, f"{title}: {100 * share:.3g}% of blocks live{note}")
    figure: Any = axes[0].figure.figure
    if ax is None:
        kinds = {"full block": _FULL, "partial block": _PARTIAL} | (
            {"hidden": _HIDDEN} if fine else {}
        )
        handles = [Patch(color=tuple(colour), label=label) for label, colour in kinds.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def png_of(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def layout_png(structure: Structure) -> bytes:
    return png_of(plot_layout(structure, managed=False))


def _largest_in_cells(packed: np.ndarray, places: np.ndarray, grid: Grid, cell: int) -> np.ndarray:
    """Of one head's blocks [n, b, b] at `places` [n, 2]; -inf where no block is live."""
    size, pooled = grid.block_size, min(cell, grid.block_size)
    parts = size // pooled
    largest = packed.reshape(-1, parts, pooled, parts, pooled).max(axis=(2, 4))
    i, j = (places.T[..., None].astype(np.int64) * size + pooled * np.arange(parts)) // cell
    image = np.full([-(-n * size // cell) for n in (grid.q_blocks, grid.k_blocks)], -np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(image, (i[:, :, None], j[:, None, :]), largest)
    return image


def plot_weights(grid: Grid, nt_lut: np.ndarray, weights: np.ndarray) -> Figure:
    """`weights` is float32 [heads, blocks, b, b]."""
    cell = 2 ** ((max(grid.q_len, grid.k_len) - 1) // _CELLS).bit_length()
    images = []
    for head, packed in enumerate(weights):
        places = nt_lut[head % grid.heads]
        live = places[:, 0] >= 0
        images.append(
            np.ma.masked_invalid(_largest_in_cells(packed[live], places[live], grid, cell))
        )
    values = np.ma.array(images).compressed()
    norm = PowerNorm(0.4, values.min(initial=0), values.max(initial=1e-30))
    figure, axes = _panels(len(images), grid, managed=True)
    for head, (panel, image) in enumerate(zip(axes, images, strict=True)):
        drawn = _show(panel, grid, image, cell, f"head {head}", norm=norm, cmap="viridis")
    label = "weight" if cell == 1 else f"largest weight of {cell:,} × {cell:,}"
    figure.colorbar(drawn, ax=axes, label=label, shrink=0.8)
    return figure
