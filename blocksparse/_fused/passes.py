"""Whether a call takes the passes of a reordered layout, or the plain layout."""

from __future__ import annotations  # PyTorch 2.6 cannot trace those of an inner function

from collections.abc import Mapping, Sequence

import numpy as np

from blocksparse._backends.interface import Backend, Tables, Tensor
from blocksparse._backends.ops import IN_SAMPLES
from blocksparse._fused.merge import join
from blocksparse._layout import Layout
from blocksparse._structure.passes import FURTHER_PASS_KEYS

_STEPS = 1024  # into which both lengths are divided
# Up to here a float32 lse gives each pass's share to 1e-4. At -1e9, all passes have the same lse.
_LARGEST_JOINABLE_BIAS = 1024


def _first_steps(order: np.ndarray | None, length: int, size: int) -> np.ndarray:
    """For each block of slots, the step that holds its first token. `_STEPS` if it has none."""
    if order is None:
        return np.arange(0, length, size) * _STEPS // length
    tokens = np.where(order < 0, length, order).reshape(-1, size).min(axis=1)
    return tokens.astype(np.int64) * _STEPS // length


def _scores_up_to_each_step(layout: Layout) -> np.ndarray:
    """For one head, on average."""
    size, at = layout.block_size, layout._structure.coordinates()
    of_queries, of_keys = (
        _first_steps(order, length, size)
        for order, length in zip(layout._orders or (None, None), layout._lengths, strict=True)
    )
    blocks = np.bincount(np.maximum(of_queries[at.query], of_keys[at.key]), minlength=_STEPS)
    return blocks[:_STEPS].cumsum() * size**2 / layout._grid.heads


def _least_lengths(layout: Layout) -> tuple[int, int]:
    """From which the passes pay. A shorter input leaves a few tokens in each of many blocks."""
    q_len, k_len = layout._lengths
    steps = 0
    if layout._plain.if_it_fits() is not None:
        queries = np.arange(1, _STEPS + 1) * q_len / _STEPS
        joins = (len(layout._passes) - 1) * FURTHER_PASS_KEYS * queries
        cost = sum(map(_scores_up_to_each_step, layout._passes), joins)
        steps = int(np.flatnonzero(cost > _scores_up_to_each_step(layout)).max(initial=-1)) + 1
    # Unless the layout is square, fewer queries may come with keys that none of their plain blocks
    # has, such as the empty end of a cache. The passes would read those.
    return steps * q_len // _STEPS if q_len == k_len else q_len, steps * k_len // _STEPS


def _is_too_large_to_join(bias: Tensor) -> Tensor:
    """For each entry of a `relative_bias`. `-inf` hides a position, and so is in no lse."""
    return (abs(bias) > _LARGEST_JOINABLE_BIAS) & (bias > float("-inf"))


def _is_shorter(to: Backend, inputs: Mapping[str, Tensor], lengths: tuple[int, int]) -> bool:
    for name, length in (("q", lengths[0]), ("k", lengths[1])):
        shape = to.shape(inputs[name])
        if shape is not None and len(shape) == 4 and to.is_known_below(shape[1], length):
            return True
    return False


def choose(to: Backend, layout: Layout, inputs: Mapping[str, Tensor]) -> tuple[Layout, ...]:
    """What to run. Lengths that are not known yet count as long."""
    if "bias" in inputs and len(layout._passes) > 1:
        return (layout,)  # a row's lse could not tell the passes' shares under a bias like -1e9
    # Whole inputs are told first, since `_least_lengths` builds the plain form.
    if not _is_shorter(to, inputs, layout._lengths):
        return layout._passes
    is_too_short = _is_shorter(to, inputs, to.derived(layout, _least_lengths))
    return (layout,) if is_too_short else layout._passes


def run(
    to: Backend,
    layout: Layout,
    tables: Tables,
    inputs: Mapping[str, Tensor],
    attributes: Mapping[str, float],
    labels: Mapping[str, str],
    wanted: int,
) -> Sequence[Tensor]:
    """As `Backend.run_layout`, for a layout that has passes."""

    def run_one(one: Layout, inputs: Mapping[str, Tensor], wanted: int) -> Sequence[Tensor]:
        return to.run_layout(IN_SAMPLES, inputs, attributes, one, tables, labels, wanted)

    def run_all(inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return join(to, [run_one(part, inputs, 2) for part in parts])

    parts = choose(to, layout, inputs)
    if len(parts) == 1:
        return run_one(parts[0], inputs, wanted)
    if "relative_bias" not in inputs:
        return run_all(inputs)
    bias = to.constant(inputs["relative_bias"])
    if (values := to.readable(bias)) is not None:
        needs_plain = _is_too_large_to_join(values).any()
        return run_one(layout, inputs, wanted) if needs_plain else run_all(inputs)
    k_shape = to.shape(inputs["k"])
    if k_shape is None or len(k_shape) != 4:
        return run_one(layout, inputs, wanted)
    # The host cannot choose, so both orders are called. One gets no keys, and computes no score.
    needs_plain = to.any_along_rows(to.flatten(_is_too_large_to_join(bias)))
    real = inputs.get("key_mask")
    if real is None:
        real = to.math.ones_like(to.constant(inputs["k"])[:, :, 0, 0]) > 0
    in_passes = run_all({**inputs, "key_mask": real & ~needs_plain})
    return join(to, [in_passes, run_one(layout, {**inputs, "key_mask": real & needs_plain}, 2)])
