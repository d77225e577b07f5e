"""Decoding against the dense peers, and against the time to read the cache."""

from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import Any

import torch

from bench.harness.agreement import check_agreement
from bench.peers import decoding_steps as steps
from bench.peers.decoding_steps import Step
from bench.peers.engines import IN_TORCH, engines
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds

SHAPES = [(8, 8, 64), (32, 8, 128), (8, 1, 128)]
TYPES = ["float32", "bfloat16"]
LENGTHS = [4096, 32768]
QUERIES = [1, 4, 8, 16, 17, 32, 64]


def _compare(step: Step) -> Row:
    q, k, v = step.tensors()
    ours = steps.ours(step, q, k, v)
    forms = {
        (name, fold): steps.dense(attend, step, q, k, v, fold)
        for name, attend in IN_TORCH.items()
        for fold in {False, step.heads > step.kv_heads}
    }
    # The engines keep their caches heads first, and are timed in float32.
    suits_engines = step == Step(step.keys, step.heads, step.kv_heads, step.size)
    others = engines(q.numpy(), k.numpy(), v.numpy()) if suits_engines else {}
    results = {str(form): partial(steps.as_ours, step, run) for form, run in forms.items()}
    tolerance = 2e-5 if step.dtype == "float32" else 1.5e-2
    check_agreement({"ours": lambda: [ours()], **results, **others}, tolerance)

    readings = steps.readings(step, k, v)
    runs: dict[Any, steps.Run] = {"ours": ours, **others, **readings}
    seconds = median_seconds(runs | forms, rounds=5)
    reading = min(seconds[name] for name in readings)
    peers = {name: min(seconds[form] for form in forms if form[0] == name) for name in IN_TORCH}
    peers |= {name: seconds[name] for name in others}
    return {
        "keys": step.keys,
        "heads": f"{step.heads}/{step.kv_heads} of {step.size}",
        "type": step.dtype,
        "order": "heads first" if step.heads_first else "keys first",
        **milliseconds({"ours": seconds["ours"], **peers, "reading": reading}),
        "× SDPA": peers["SDPA"] / seconds["ours"],
        "× fastest peer": min(peers.values()) / seconds["ours"],
        "% of reading's rate": 100 * reading / seconds["ours"],
    }


def _summary(rows: list[Row]) -> list[Row]:
    columns = ["× SDPA", "× fastest peer", "% of reading's rate"]
    values = {name: [float(row[name]) for row in rows] for name in columns}
    return [
        {"ratio": name, "geometric mean": geometric_mean(x), "worst": min(x)}
        for name, x in values.items()
    ]


def _other_steps(keys: int) -> list[Row]:
    rows: list[Row] = []
    for shape, dtype in ((SHAPES[0], "float32"), (SHAPES[1], "bfloat16")):
        step = Step(keys, *shape, dtype)
        variants = {
            "4 queries": step._replace(queries=4),
            f"pages of {steps.PAGE_SIZE}": step._replace(paged=True, heads_first=False),
            "window of 512": step._replace(window=512),
        }
        rows += [{"step": name, **_compare(variant)} for name, variant in variants.items()]
    return rows


def _curve(keys: int, shape: tuple[int, int, int]) -> list[Row]:
    """The time for each number of queries, in both types."""
    runs = {}
    for dtype in TYPES:
        step = Step(keys, *shape, dtype, queries=max(QUERIES))
        q, k, v = step.tensors()
        for count in QUERIES:
            runs[f"{dtype} {count}"] = steps.ours(step._replace(queries=count), q[:, :count], k, v)
    seconds = median_seconds(runs, rounds=3)
    rows: list[Row] = []
    for dtype in TYPES:
        own = {count: seconds[f"{dtype} {count}"] for count in QUERIES}
        gains = {f"× float32 at {n}": seconds[f"float32 {n}"] / own[n] for n in (8, 16)}
        rows.append(
            {
                "keys": keys,
                "heads": "{}/{} of {}".format(*shape),
                "type": dtype,
                **milliseconds({str(count): time for count, time in own.items()}),
                "17 / 16": own[17] / own[16],
                **(gains if dtype != "float32" else {}),
            }
        )
    return rows


def measure() -> Tables:
    cases = product(LENGTHS, SHAPES, TYPES, (True, False))
    with torch.no_grad():
        rows = [_compare(Step(keys, *shape, dtype, order)) for keys, shape, dtype, order in cases]
        return {
            "One query against a whole cache": rows,
            "The same, in sum": _summary(rows),
            "Other steps of decoding": _other_steps(32768),
            "From 1 to 64 queries against a whole cache": [
                row for case in product(LENGTHS, SHAPES) for row in _curve(*case)
            ],
        }
