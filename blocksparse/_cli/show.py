"""Draw a layout, and say what it costs."""

import argparse
from pathlib import Path

import numpy as np

from blocksparse._checks import BLOCK_SIZES
from blocksparse._cli import layout_argument
from blocksparse._cli.words import in_bytes
from blocksparse._layout import Layout
from blocksparse._layout.partition import Partition
from blocksparse._layout.replacing import replacing
from blocksparse._structure import bits
from blocksparse._structure.structure import FULL, Structure

_FEW = 0.5  # a share of the computed scores
_WORTHWHILE = 1.25  # the factor that another order must save
_CLEARLY_FASTER = 1.18  # the same for other blocks; less is within the error of the estimate
# The time of a training step on a CPU, by block size: for each score in a live block, and for each
# query. The unit is a score that the kernels do not skip. docs/command-line.md has the method.
_TIME_OF_SCORE = {8: 0.25, 16: 0.41, 32: 0.18, 64: 0.105}
_TIME_OF_QUERY = {8: 370, 16: 280, 32: 280, 64: 280}
_QUICK = 2**22  # rows of live blocks, up to which it takes a moment to reorder a layout
_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layout_argument.add_to(parser, default_length=1024)
    parser.add_argument(
        "--output", type=Path, metavar="x.png|x.svg|x.pdf", help="also save a picture"
    )
    parser.add_argument(
        "--devices",
        type=layout_argument.positive,
        metavar="N",
        help="also say how that many devices would share one sequence",
    )


def _computed_at(structure: Structure, size: int) -> int:
    """The scores in the blocks of a smaller `size` that hold a visible position."""
    parts = structure.grid.block_size // size
    words = np.bitwise_or.reduce(structure.masks.reshape(-1, parts, size), axis=2)
    in_masks = np.count_nonzero(words.view(bits.word_type(size)), axis=1)
    queries, keys = structure.grid.extents(structure.coordinates())
    ids, in_full = structure.mask_ids, -(-queries // size) * -(-keys // size)
    return int(np.where(ids == FULL, in_full, np.append(0, in_masks)[ids]).sum()) * size**2


def _block_size_advice(layout: Layout) -> str:
    passes, grid = layout._passes or (layout,), layout._grid
    sizes = [n for n in BLOCK_SIZES if n <= layout.block_size]
    scores = {n: sum(_computed_at(one._structure, n) for one in passes) for n in sizes}
    queries = len(passes) * grid.heads * grid.q_len
    # At every block size, the kernels skip the squares of 8 positions that are wholly hidden.
    times = {
        n: scores[8] + _TIME_OF_SCORE[n] * scores[n] + _TIME_OF_QUERY[n] * queries for n in sizes
    }
    size = min(sizes, key=times.__getitem__)
    if times[layout.block_size] <= _CLEARLY_FASTER * times[size]:
        return "Few computed scores are visible, but no other block size would be much faster."
    return (
        f"Few computed scores are visible. Block size {size} would take about "
        f"{_percent(times[size] / times[layout.block_size], 1)} of the time on a CPU."
    )


def _order_advice(layout: Layout, options: argparse.Namespace) -> str | None:
    if options.reorder:
        return None if layout._passes else "No other order does better."
    computed, visible = layout.num_computed, layout.num_visible
    if layout_argument.names_a_file(options.layout) or computed <= _WORTHWHILE * visible:
        return None
    if computed > _QUICK * layout.block_size:
        return "For strides and grids, try --reorder." if visible < _FEW * computed else None
    reordering = argparse.Namespace(**vars(options) | {"reorder": True})
    fewer = layout_argument.layout_of(reordering, options.block_size).num_computed
    if computed <= _WORTHWHILE * fewer:
        return None
    share = _percent(fewer / computed, 2)
    return f"With --reorder, the fused op would compute {share} as many scores."


def _percent(share: float, digits: int = 3) -> str:
    return f"{float(f'{100 * share:.{digits}g}'):g}%"  # 100 in two digits would be 1e+02


def _print_devices(partition: Partition) -> None:
    work, received = partition.num_computed, partition.num_received
    count, rows = partition.positions.shape
    total = max(int(work.sum()), 1)
    print(f"\n{'device':>6}{'work':>9}{'keys received':>16}")
    for device in range(count):
        print(f"{device:>6}{_percent(work[device] / total):>9}{received[device]:>16,}")
    print(
        f"The busiest has {work.max() * count / total:.3f} times the mean work. Gathering all keys "
        f"would bring each device {(count - 1) * rows:,}."
    )


def run(options: argparse.Namespace) -> None:
    if options.output and options.output.suffix.lower() not in _FORMATS:
        raise ValueError(f"--output must end in .png, .svg or .pdf, got '{options.output}'")
    layout = layout_argument.layout_of(options, options.block_size)
    partition = layout.partition(options.devices) if options.devices else None
    if options.output:
        with replacing(options.output) as file:
            figure = layout._figure(managed=False)
            figure.savefig(file, format=options.output.suffix[1:].lower(), dpi=200)
    grid, plain, computed = layout._grid, layout._plain.if_it_fits(), layout.num_computed
    dense, passes = grid.heads * grid.q_len * grid.k_len, len(layout._passes)
    count = f"{passes} pass{'es' * (passes > 1)}"
    visible = layout.num_visible / max(computed, 1)
    scores = "float32 scores for " + ("a head" if grid.heads == 1 else f"{grid.heads} heads")
    print(layout, end="\n\n")
    if plain is None:
        print(f"reordered    in {count}; the plain order has too many live blocks")
    else:
        blocks = grid.heads * grid.q_blocks * grid.k_blocks
        print(f"live blocks  {len(plain.key_blocks):,} of {blocks:,}")
        print(f"density      {_percent(layout.density)}")
        if passes:
            saving = _percent(computed / Layout._of(plain).num_computed)
            print(f"reordered    {saving} of the plain order's scores, in {count}")
    print(f"computed     {computed:,} scores, {_percent(computed / dense)} of dense")
    print(f"visible      {_percent(visible)} of the computed scores")
    if plain is not None:
        packed = len(plain.key_blocks) * grid.block_size**2
        print(f"memory       {in_bytes(4 * packed)} of {scores}; dense {in_bytes(4 * dense)}")
    if computed and visible < _FEW:
        print(_block_size_advice(layout))
    if advice := _order_advice(layout, options):
        print(advice)
    if partition is not None:
        _print_devices(partition)
