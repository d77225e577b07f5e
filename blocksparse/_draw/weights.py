"""A figure of attention weights."""

from functools import partial

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from blocksparse._draw import page
from blocksparse._draw.panel import POINTS, Panel
from blocksparse._draw.pixels import Pixels
from blocksparse._structure import bits
from blocksparse._structure.structure import Grid, Structure

_CELLS = 1024  # at most, along an axis


def _largest_in_cells(packed: np.ndarray, places: np.ndarray, grid: Grid, cell: int) -> np.ndarray:
    """Of one head's blocks [n, b, b] at `places` [n, 2]; -inf where nothing is visible."""
    size, pooled = grid.block_size, min(cell, grid.block_size)
    parts = size // pooled
    largest = packed.reshape(-1, parts, pooled, parts, pooled).max(axis=(2, 4))
    i, j = (places.T[..., None].astype(np.int64) * size + pooled * np.arange(parts)) // cell
    shape = [-(-n * size // cell) for n in (grid.q_blocks, grid.k_blocks)]
    image = np.full(shape, -np.inf, np.float32)
    with np.errstate(invalid="ignore"):
        np.maximum.at(image, (i[:, :, None], j[:, None, :]), largest)
    return image


def _largest_in_pixels(image: np.ndarray, cell: int, rows: Pixels, columns: Pixels) -> np.ndarray:
    image = image[: -(-rows.stop // cell), : -(-columns.stop // cell)]
    for axis, pixels in enumerate((rows, columns)):
        firsts = (pixels.start + pixels.span * np.arange(pixels.number)) // cell
        image = np.maximum.reduceat(image, firsts.astype(int), axis)
    return np.ma.masked_invalid(image)


def _in_blocks(dense: np.ndarray, places: np.ndarray, grid: Grid) -> np.ndarray:
    size = grid.block_size
    padded = np.pad(dense, [(0, -length % size) for length in dense.shape])
    return padded.reshape(grid.q_blocks, size, grid.k_blocks, size)[places[:, 0], :, places[:, 1]]


def plot_weights(structure: Structure, weights: np.ndarray) -> Figure:
    """`weights` is float32 [heads, blocks, b, b] or [heads, q_len, k_len]."""
    grid, at = structure.grid, structure.coordinates()
    cell = 2 ** ((max(grid.q_len, grid.k_len) - 1) // _CELLS).bit_length()
    no_words = np.empty((0, grid.block_size), bits.word_type(grid.block_size))
    words = np.concatenate([no_words, *(words for _, _, words in structure.words())])
    images = []
    for head, of_head in enumerate(weights):
        own = at.head == head % grid.heads
        places = np.stack([at.query[own], at.key[own]], axis=1)
        blocks = of_head[: len(places)] if of_head.ndim == 3 else _in_blocks(of_head, places, grid)
        visible = np.where(bits.unpack(words[own]), blocks, -np.inf)
        images.append(_largest_in_cells(visible, places, grid, cell))
    values = np.concatenate([image[np.isfinite(image)] for image in images])
    norm = PowerNorm(0.4, values.min(initial=0), values.max(initial=1e-30))
    shape, colours = (grid.q_len, grid.k_len), {"norm": norm, "cmap": "viridis"}
    groups = [
        [Panel(shape, partial(_largest_in_pixels, image, cell), f"head {head}", colours=colours)]
        for head, image in enumerate(images)
    ]
    figure = page.new_figure(groups, None, managed=True)
    bar = figure.colorbar(figure.axes[0].images[0], ax=figure.axes, shrink=0.8)
    bar.set_label("largest weight in a pixel", fontsize=POINTS)
    bar.ax.tick_params(labelsize=POINTS - 1)
    return figure
