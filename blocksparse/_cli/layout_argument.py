"""PATTERN_OR_FILE and its options, which `show` and `bench` share."""

import argparse
import os
import re
from collections.abc import Sequence

from blocksparse import patterns
from blocksparse._checks import BLOCK_SIZES
from blocksparse._layout import Layout
from blocksparse._structure.from_arrays import ELEMENT_MASK_ADVICE


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text.replace("_", "")):
        raise argparse.ArgumentTypeError(
            f"must be a positive whole number below 10^9, got '{text}'"
        )
    return int(text.replace("_", ""))


def _number_or_word(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def add_to(
    parser: argparse.ArgumentParser,
    default_length: int,
    block_sizes: Sequence[int | str] = BLOCK_SIZES,
) -> None:
    parser.add_argument(
        "layout", metavar="PATTERN_OR_FILE", help="such as 'causal & window(255, 0)'"
    )
    parser.add_argument(
        "--length",
        type=positive,
        metavar="N",
        help=f"for a pattern; default: that of its grid, or else {default_length}",
    )
    parser.add_argument(
        "--block-size", type=_number_or_word, choices=block_sizes, help="default 64"
    )
    parser.add_argument(
        "--reorder", action="store_true", help="visit tokens in an order that fills the blocks"
    )
    parser.set_defaults(default_length=default_length)


def names_a_file(text: str) -> bool:
    return os.path.isfile(text) or bool(re.search(r"/|\.np[yz]$", text))


def layout_of(options: argparse.Namespace, block_size: int | None) -> Layout:
    if names_a_file(options.layout):
        layout = Layout.load(options.layout, block_size=block_size)
        if options.reorder and not layout._passes:
            raise ValueError("--reorder is for patterns; this file was saved in the plain order")
        if options.length is not None and {options.length} != set(layout.shape[1:]):
            counts_blocks = options.length == layout._grid.q_blocks
            raise ValueError(
                f"--length is for patterns; this file's lengths are {layout.shape[1:]}"
                + (ELEMENT_MASK_ADVICE if counts_blocks else "")
            )
        return layout
    pattern = patterns.parse(options.layout)
    length = options.length or pattern._grid_tokens or options.default_length
    return pattern.layout(length, block_size=block_size or 64, reorder=options.reorder)
