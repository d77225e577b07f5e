"""Training speed against length and against density, beside dense attention; and their chart."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import blocksparse as bs
from bench.harness.agreement import normal_inputs
from bench.peers import tensorflow_steps as tf_steps
from bench.peers import torch_steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables
from tools.harness.workloads import HEAD_SIZE, HEADS

CHART = Path("build/speed.png")
_DENSITY_LENGTH = 2048


def _milliseconds(
    layouts: dict[str, bs.Layout], dense: torch_steps.Attend, length: int
) -> dict[str, float]:
    arrays = normal_inputs((1, length, HEADS, HEAD_SIZE))
    runs = {
        name: tf_steps.step(tf_steps.fused(x), arrays, train=True) for name, x in layouts.items()
    }
    runs["dense SDPA"] = torch_steps.step(dense, arrays, train=True)
    return {name: 1e3 * seconds for name, seconds in median_seconds(runs, rounds=9).items()}


def _at_length(length: int) -> Row:
    texts = ("causal()", "causal() & fixed(128, 32)", "window(511, 0)")
    layouts = {text: bs.patterns.parse(text).layout(length, block_size=32) for text in texts}
    return {"tokens": length, **_milliseconds(layouts, torch_steps.causal, length)}


def _at_density(density: float) -> Row:
    rng = np.random.default_rng(0)
    layouts = {
        f"block {size}": bs.Layout(rng.random((_DENSITY_LENGTH // size,) * 2) < density, size)
        for size in (8, 16, 32, 64)
    }
    return {"density": density, **_milliseconds(layouts, torch_steps.unmasked, _DENSITY_LENGTH)}


def _dense_wins_above(rows: list[Row]) -> Row:
    def crossing(name: str) -> str | float:
        points = [
            (float(row[name]) / float(row["dense SDPA"]), float(row["density"])) for row in rows
        ]
        if points[0][0] >= 1:
            return f"below {points[0][1]}"
        for low, high in pairwise(points):
            if high[0] >= 1:
                return float(np.interp(1, [low[0], high[0]], [low[1], high[1]]))
        return "never"

    return {name: crossing(name) for name in rows[0] if name.startswith("block")}


def _draw(tables: Tables) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for ax, (title, rows) in zip(figure.subplots(1, 2), tables.items(), strict=True):
        x, *lines = rows[0]
        for name in lines:
            style = "k--" if name == "dense SDPA" else "o-"
            ax.plot([row[x] for row in rows], [row[name] for row in rows], style, label=name)
        ax.set(title=title, xlabel=x, ylabel="forward and backward, ms")
        if x == "tokens":
            ax.set(xscale="log", yscale="log")
            ax.set_xticks([row[x] for row in rows], [f"{row[x]:,}" for row in rows])
            ax.set_xticks([], minor=True)
        ax.legend(frameon=False)
    figure.savefig(CHART)


def measure() -> Tables:
    by_density = [_at_density(density) for density in (0.05, 0.25, 0.5, 0.75, 1.0)]
    tables: Tables = {
        "Causal patterns at block 32": [_at_length(2**power) for power in range(8, 14)],
        f"Random blocks at {_DENSITY_LENGTH:,} tokens": by_density,
    }
    _draw(tables)
    return tables | {"The density above which dense SDPA wins": [_dense_wins_above(by_density)]}
