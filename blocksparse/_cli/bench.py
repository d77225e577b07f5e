"""Time sparse attention on a layout against dense attention, and time each kernel."""

import argparse
import json
from functools import partial
from typing import Any

from blocksparse import _kernels
from blocksparse._backends import numpy as numpy_backend
from blocksparse._checks import BLOCK_SIZES, FLOAT_TYPES, printable
from blocksparse._cli import bench_report, kernel_times, layout_argument
from blocksparse._cli.layout_argument import positive
from blocksparse._layout import Layout
from blocksparse._measure.comparison import Comparison, Problem, compare, within_causal
from blocksparse._measure.steps.choice import NAMES, installed_framework
from blocksparse._measure.steps.interface import Framework, Sparse
from blocksparse._measure.steps.numpy import NumPy

_KERNELS = {
    "nt": "scores, q @ k.T",
    "nn": "output, weights @ v",
    "tn": "gradient, weights.T @ dy",
    "softmax": "weights, without a mask",
    "masked_softmax": "weights, with the mask",
    "softmax_grad": "gradient of the softmax",
    "fused_forward": "bs.attention",
    "fused_backward": "its gradients",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layout_argument.add_to(parser, default_length=4096, block_sizes=(*BLOCK_SIZES, "all"))
    add = partial(parser.add_argument, type=positive)
    add("--batch", default=1, metavar="N", help="default 1")
    add("--heads", metavar="H", help="default 8, or the layout's own")
    add("--kv-heads", metavar="H", help="key/value heads; default: as many as --heads")
    add("--head-size", default=64, metavar="D", help="default 64")
    parser.add_argument("--dtype", choices=FLOAT_TYPES, default="float32")
    parser.add_argument("--device", type=str.lower, choices=["cpu", "gpu", "cuda"], default="cpu")
    parser.add_argument("--framework", choices=NAMES, help="default: the first that is installed")
    parser.add_argument("--decode", action="store_true", help="time the last query alone")
    add("--top-blocks", metavar="N", help="choose N blocks for each query, under causal or full")
    parser.add_argument("--no-dense", action="store_true", help="leave dense attention out")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def _layouts(options: argparse.Namespace, notes: list[str]) -> list[Layout]:
    """At each block size, the plain layout, and then the reordered one if that is another."""
    sizes = [options.block_size]
    if options.block_size == "all":
        if layout_argument.names_a_file(options.layout):
            raise ValueError("--block-size all is for patterns; a file has one block size")
        sizes = sorted(BLOCK_SIZES, reverse=True)
    layouts: list[Layout] = []
    for size in sizes:
        try:
            layout = layout_argument.layout_of(options, size)
        except ValueError as error:  # small blocks may be too many
            if not layouts:
                raise
            notes.append(f"Block size {size} was not timed: {error}.")
            continue
        layouts += [Layout._of(layout._structure), layout] if layout._passes else [layout]
    if options.reorder and not any(layout._passes for layout in layouts):
        notes.append("No other order does better for this pattern.")
    return layouts


def _problem(options: argparse.Namespace, own_heads: int) -> Problem:
    heads = options.heads or (8 if own_heads == 1 else own_heads)
    kv_heads = options.kv_heads or heads
    if own_heads not in (1, heads):
        raise ValueError(f"--heads must be the layout's {own_heads}, got {heads}")
    if heads % kv_heads:
        raise ValueError(f"--kv-heads must divide the {heads} heads, got {kv_heads}")
    return Problem(options.batch, heads, kv_heads, options.head_size, options.dtype)


def _contenders(options: argparse.Namespace, layouts: list[Layout]) -> list[Sparse]:
    if options.decode and options.reorder:
        raise ValueError("--decode cannot be given with --reorder: decoding takes the plain order")
    if options.top_blocks is None:
        return [Sparse(layout) for layout in layouts]
    (heads, q_len, k_len), causal = layouts[0].shape, within_causal(layouts[0]._structure)
    everything = heads * q_len * (k_len + causal) // (1 + causal)
    if q_len != k_len or layouts[0].num_visible != everything:
        raise ValueError("--top-blocks chooses among all keys, so it needs causal or full")
    return [Sparse(layout, options.top_blocks, causal) for layout in layouts]


def _comparison(
    options: argparse.Namespace, contenders: list[Sparse], problem: Problem
) -> tuple[Framework, Comparison]:
    on_gpu, with_dense, note = options.device != "cpu", not options.no_dense, None
    needs_framework = on_gpu or options.framework or options.decode or options.top_blocks
    if needs_framework or with_dense:
        among = [options.framework] if options.framework else NAMES
        try:
            if framework := installed_framework(on_gpu, among):
                found = compare(framework, contenders, problem, with_dense, options.decode)
                return framework, found
            if needs_framework:
                raise ValueError(f"this needs {' or '.join(among)}, for the {options.device}")
            note = "it needs PyTorch, JAX or TensorFlow, and none is installed"
        except (ImportError, RuntimeError) as error:  # such as no compiler for the glue
            if needs_framework:
                raise
            first_line = printable(str(error).strip().partition("\n")[0])
            note = f"the framework failed: {first_line}"
    return NumPy(), compare(NumPy(), contenders, problem, with_dense=False)._replace(note=note)


def run(options: argparse.Namespace) -> None:
    notes: list[str] = []
    layouts = _layouts(options, notes)
    problem = _problem(options, layouts[0].shape[0])
    backend = kernel_times.backend_on(options.device)
    contenders = _contenders(options, layouts)
    framework, found = _comparison(options, contenders, problem)
    if found.note:
        notes.append(f"Dense attention was not timed: {found.note}.")
    report: dict[str, Any] = {
        "framework": framework.name,
        "framework_threads": None if framework.on_gpu else framework.threads(),
        **bench_report.summary(contenders, found),
        "notes": notes,
    }
    size = bench_report.fastest(report["sparse"], "forward" if options.decode else "training")[
        "block_size"
    ]
    plain = next(layout for layout in layouts if layout.block_size == size)
    is_whole_layout = not (options.decode or options.top_blocks)
    kernels = kernel_times.measure(backend, plain, problem) if is_whole_layout else {}

    setting = {
        "q_len": 1 if options.decode else plain.shape[1],
        "k_len": plain.shape[2],
        "block_size": size,
        "heads": problem.heads,
        "kv_heads": problem.kv_heads,
        **{name: getattr(options, name) for name in ("batch", "head_size", "dtype", "device")},
    }
    if options.top_blocks:
        setting["top_blocks"] = options.top_blocks
    if options.device == "cpu":
        setting |= {
            "isa": _kernels.default_instruction_set(),
            "threads": numpy_backend.default_threads(),
        }
    if options.json:
        alone = {
            **setting,
            "density": plain.density if is_whole_layout else None,
            "kernels": kernels,
        }
        print(json.dumps(alone | report, indent=1))
        return
    print(bench_report.table(report), end="\n\n")
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    for name, result in kernels.items():
        time = f"{result['ms']:10.3f} ms{result['rate']:10.1f} {result['unit']:9}"
        print(f"{name:16}{time}{_KERNELS[name]}")
