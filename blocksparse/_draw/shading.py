"""The colours of a head's pixels: no thin feature is lost, and no stride makes a false pattern."""

import math

import numpy as np
import scipy.ndimage
import scipy.sparse
from matplotlib.colors import to_rgb

from blocksparse._draw.overview import Cells, shares
from blocksparse._draw.pixels import Pixels
from blocksparse._structure.structure import Structure

FULL_COLOUR, PARTIAL_COLOUR, HIDDEN_COLOUR = "#1f4e8c", "#c8590a", "#fbe7d0"
KEY_COLOUR = "#3a9a78"  # of what one query sees, where the other colours are about blocks
_RADIUS = 1.25  # of the filter, in pixels; a narrower one lets strides alias
_SAMPLES = 2  # along a pixel; with one, ink would depend on where in its pixel a line peaks
_LINE = 0.95  # the ink of a line, however thin
_BOLD = 0.7  # an exponent that widens lines
_SPARSEST, _DENSEST = 0.35, 0.75  # the ink of an even area that is neither empty nor solid


def _cells(pixels: Pixels, length: int, block_size: int) -> Cells:
    """Finer than the pixels, so that the filter and not the cells decides what is kept."""
    span = 2 ** max(0, math.floor(math.log2(pixels.span / 1.5)))
    whole = max(span, block_size)
    return Cells(pixels.start // whole * whole, min(-(-pixels.stop // whole) * whole, length), span)


def _weights(pixels: Pixels, cells: Cells) -> scipy.sparse.csr_array:
    """[samples, cells]: the share of a tent around each sample that lies over each cell."""
    radius, step = (0.5, 1) if pixels.exact else (_RADIUS, 1 / _SAMPLES)
    # With no margin, a line along the edge would lose half its width.
    margin = 0 if pixels.exact else min(0.75, pixels.number / 4)
    scale = (pixels.number - 2 * margin) / (pixels.stop - pixels.start)
    edges = margin + (cells.edges - pixels.start) * scale
    x = np.clip((edges - np.arange(step / 2, pixels.number, step)[:, None]) / radius, -1, 1)
    return scipy.sparse.csr_array(np.diff(x - x * abs(x) / 2))


def _ink(share: np.ndarray, filtered: np.ndarray) -> np.ndarray:
    """Stretches the contrast around each sample, along the axes that `filtered` names.

    Between the least and greatest share nearby, ink rises smoothly with the share. A threshold
    would bring back the aliasing that the filter took out.
    """

    def ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.divide(a, b, out=np.ones_like(a), where=b > a)

    def of_even_area(share: np.ndarray) -> np.ndarray:
        return np.where(share < 1, _SPARSEST + (_DENSEST - _SPARSEST) * share, 1) * (share > 0)

    share = np.where(share > 1 - 1e-13, 1, share)
    near, far = (tuple(1 + 2 * reach * filtered) for reach in (_SAMPLES, 3 * _SAMPLES))
    low, high = scipy.ndimage.minimum_filter(share, near), scipy.ndimage.maximum_filter(share, near)
    # `low` is a background if some area nearby is all that low, and else a trough between lines.
    bottom = of_even_area(low) * ratio(low, scipy.ndimage.minimum_filter(high, far))
    # `high` is a line unless some area nearby is all that high.
    evenness = ratio(scipy.ndimage.maximum_filter(low, far), high) ** 2
    top = np.where(high < 1, _LINE + (of_even_area(high) - _LINE) * evenness, 1)
    return bottom + (top - bottom) * ratio(share - low, high - low) ** np.where(high < 1, _BOLD, 1)


def paint(structure: Structure, head: int, style: str, rows: Pixels, columns: Pixels) -> np.ndarray:
    """uint8 [rows, columns, 3]. The style "keys" is "mask" in another colour."""
    grid = structure.grid
    down = _cells(rows, grid.q_len, grid.block_size)
    across = _cells(columns, grid.k_len, grid.block_size)
    left, right = _weights(rows, down), _weights(columns, across).T
    live, visible, full = (left @ share @ right for share in shares(structure, head, down, across))
    filtered = ~np.array([rows.exact, columns.exact])

    def over(below: np.ndarray, colour: np.ndarray, ink: np.ndarray) -> np.ndarray:
        return below + (colour - below) * ink[..., None]

    image, colour = np.ones(3), np.array(to_rgb(KEY_COLOUR if style == "keys" else FULL_COLOUR))
    if style == "blocks":
        image = over(image, np.array(to_rgb(HIDDEN_COLOUR)), _ink(live, filtered))
        colour = over(np.array(to_rgb(PARTIAL_COLOUR)), colour, full / np.maximum(visible, 1e-300))
    image = over(image, colour, _ink(visible, filtered))
    samples = image.reshape(rows.number, len(image) // rows.number, columns.number, -1, 3)
    return np.rint(255 * samples.mean((1, 3))).astype(np.uint8)
