"""Adds each row of results to a file at once, so that a later failure loses none."""

import json
from pathlib import Path

from tools.harness.report import Row, line


def append(results: Path, row: Row) -> None:
    """`results` gets one JSON object a line."""
    with results.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row, ensure_ascii=False) + "\n")


def record(results: Path, row: Row) -> None:
    """Also prints the row."""
    append(results, row)
    print(line(row), flush=True)
