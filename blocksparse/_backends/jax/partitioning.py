"""Tells XLA how to divide a call among the devices over which `jit` has sharded its operands.

It reads XLA's own tilings and needs none of the program's meshes. JAX's usual way, by those, would
refuse any program that names two meshes or only an abstract one, even where nothing of ours is
sharded.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

from blocksparse._backends import pieces
from blocksparse._backends.jax import library, local, private
from blocksparse._backends.jax.call import Arrays, Call, halves
from blocksparse._backends.pieces import QUERIES, UNNAMED, Axes, cut_as

_DEVICES = "devices"  # the axis of our own mesh, along which they have their numbers in the program


class _Grid(NamedTuple):
    """Which device computes which piece."""

    axes: Axes
    ids: np.ndarray  # [pieces along each of `axes`..., devices that compute the same piece]

    @property
    def pieces(self) -> int:
        return math.prod(self.ids.shape[:-1])

    def sharding(self, axes: Axes, devices: Sequence[Any]) -> Any:
        """Of an array with these axes."""
        cuts = [cut_as(axis) for axis in axes]
        places = [self.axes.index(axis) for axis in cuts if axis in self.axes]
        counts = [self.ids.shape[self.axes.index(x)] if x in self.axes else 1 for x in cuts]
        ids = np.moveaxis(self.ids, places, range(len(places))).ravel().tolist()
        return private.tiled_sharding(devices, counts, len(devices) // math.prod(counts), ids)

    def own_piece(self, axis: str) -> jax.Array:
        """Which one along that axis the device has."""
        of_devices = np.indices(self.ids.shape, np.int32)[self.axes.index(axis)].ravel()
        return jnp.asarray(of_devices[self.ids.ravel().argsort()])[jax.lax.axis_index(_DEVICES)]

    def sum_of_terms(self, x: jax.Array, axes: Axes) -> jax.Array:
        """An output that lacks an axis along which the call is cut has a term in each piece."""
        lacking = [at for at, axis in enumerate(self.axes) if axis not in map(cut_as, axes)]
        if not lacking:
            return x
        terms = math.prod(self.ids.shape[at] for at in lacking)
        groups = np.moveaxis(self.ids, lacking, range(-len(lacking), 0)).reshape(-1, terms)
        total = jax.lax.psum(x.astype(jnp.float32), _DEVICES, axis_index_groups=groups.tolist())
        return total.astype(x.dtype)


def _grid(call: Call, operands: Sequence[Any], devices: int) -> _Grid:
    """Follows the operand that is cut into most pieces, so far as all the others can be too."""
    inputs = call.named(operands)
    axes = call.input_axes(inputs)
    most_pieces = dict.fromkeys(call.separable_axes(), 0)
    if not any("q_bounds" in names for names in call.mapped):
        most_pieces[QUERIES] = pieces.query_units(
            operands[0].shape[-3], inputs, dict(call.attributes)
        )
    for name, x in inputs.items():
        for axis, size in zip(map(cut_as, axes[name]), x.shape, strict=True):
            if axis in most_pieces:
                most_pieces[axis] = math.gcd(most_pieces[axis], size)

    grids = [_Grid((), np.arange(devices))]
    for name, x in inputs.items():
        if (tiling := private.tiling_of(x)) is None:
            continue
        cuts, (tiles, holders) = tuple(map(cut_as, axes[name])), tiling
        # Each axis's tiles become (pieces, devices to a piece), and the latter all move to the end.
        counts = [math.gcd(n, most_pieces.get(a, 1)) for a, n in zip(cuts, tiles, strict=False)]
        pairs = [size for c, n in zip(counts, tiles, strict=False) for size in (c, n // c)]
        ids = np.reshape(holders, (*pairs, -1))
        ids = np.moveaxis(ids, range(0, 2 * x.ndim, 2), range(x.ndim))
        kept = {axis: count for axis, count in zip(cuts, counts, strict=True) if count > 1}
        grids.append(_Grid(tuple(kept), ids.reshape(*kept.values(), -1)))
    return max(grids, key=lambda grid: grid.pieces)


def _propagation_rule(call: Call, operands: Sequence[Any], output_axes: list[Axes]) -> str:
    """In Shardy's notation, like einsum's: a sharding spreads among the axes of one name."""
    arrays = [*call.input_axes(call.named(operands)).values(), *output_axes]
    terms = [
        " ".join(f"own{n}_{at}" if axis == UNNAMED else axis for at, axis in enumerate(axes))
        for n, axes in enumerate(arrays)
    ]
    return (
        f"fingerprint, {', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"
    )


def _int32(x: jax.Array) -> jax.Array:
    """From `halves`. A value that does not fit stays far from any position."""
    low, high = x[..., 0], x[..., 1]
    return jnp.where(high == low >> 31, low, jnp.where(high < 0, -pieces.FAR, pieces.FAR))


def _run_piece(call: Call, grid: _Grid, inputs: Arrays) -> list[jax.Array]:
    if QUERIES in grid.axes and "q_offset" in call.described.inputs:
        count = inputs["q"].shape[-3]
        q_len = count * grid.ids.shape[grid.axes.index(QUERIES)]
        whole = {name: _int32(inputs[name]) for name in ("q_offset", "q_bounds") if name in inputs}
        start = count * grid.own_piece(QUERIES)[None]
        places = pieces.places_of_queries(jnp, whole, q_len, start, count)
        inputs = {**inputs, **{name: halves(x) for name, x in places.items()}}
        call = dataclasses.replace(
            call, inputs=tuple(x for x in call.described.inputs if x in inputs)
        )
    return local.run(call, *(inputs[name] for name in call.inputs))


def _partitioned(call: Call, devices: Sequence[Any], *operands: Any) -> Sequence[jax.Array]:
    output_axes = call.output_axes(call.named(operands))

    def partition(_mesh: Any, arguments: Any, _: Any) -> tuple[Any, Callable[..., Any], Any, Any]:
        grid = _grid(call, arguments[1:], len(devices))

        def run(_fingerprint: Any, *own: Any) -> tuple[jax.Array, ...]:
            return tuple(
                map(grid.sum_of_terms, _run_piece(call, grid, call.named(own)), output_axes)
            )

        input_axes = [(UNNAMED,), *call.input_axes(call.named(arguments[1:])).values()]
        outputs, inputs = (
            tuple(grid.sharding(axes, devices) for axes in arrays)
            for arrays in (output_axes, input_axes)
        )
        return jax.sharding.Mesh(np.array(devices), (_DEVICES,)), run, outputs, inputs

    function = custom_partitioning(lambda _fingerprint, *whole: tuple(local.run(call, *whole)))
    function.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        decode_shardings=False,
        sharding_rule=_propagation_rule(call, operands, output_axes),
    )
    # The program holds only a pointer to `partition`, which the compilation cache may leave out of
    # its key. Calls that differ in an attribute, or in their workspace, must still be different
    # programs.
    identity = call, call.is_for_own_gpus and library.workspace_rules()
    return function(np.array([zlib.crc32(repr(identity).encode())], np.uint32), *operands)


def lower(context: Any, operands: Sequence[Any], call: Call, devices: Sequence[Any]) -> Any:
    """Tilings go by a device's number in the program, so any `devices` of the right count serve."""
    rule = mlir.lower_fun(partial(_partitioned, call, tuple(devices)), multiple_results=True)
    return rule(private.lowering_on(devices, context), *operands)
