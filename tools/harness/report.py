"""Results as rows of named values, printed as Markdown tables."""

from collections.abc import Mapping, Sequence

Row = Mapping[str, str | float]
Tables = dict[str, Sequence[Row]]


def milliseconds(seconds: Mapping[str, float]) -> Row:
    return {f"{name}, ms": 1e3 * value for name, value in seconds.items()}


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def line(row: Row) -> str:
    return " | ".join(f"{column}: {_cell(value)}" for column, value in row.items())


def markdown(title: str, rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(len(cells[i]) for cells in lines) for i in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.rjust, cells, widths))} |" for cells in lines)
    return f"{title}\n\n{table}\n"
