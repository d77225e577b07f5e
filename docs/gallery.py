"""Draws the pictures of docs/patterns.md from the patterns that its gallery names."""

import re
import sys
from pathlib import Path

from blocksparse import patterns

DOCS = Path(__file__).parent
ENTRY = re.compile(r"`(.+)`, at ([\d,]+) tokens and block (\d+)(, reordered)?\.\n\n!\[.*\]\((.+)\)")


def main(directory: Path) -> None:
    for text, length, size, reordered, file in ENTRY.findall((DOCS / "patterns.md").read_text()):
        layout = patterns.parse(text).layout(
            int(length.replace(",", "")), block_size=int(size), reorder=bool(reordered)
        )
        (directory / file).parent.mkdir(exist_ok=True)
        (directory / file).write_bytes(layout._repr_png_())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DOCS)
