"""Tells XLA how to divide a call among the devices over which `jit` has sharded its operands.

It reads XLA's own tilings and needs no mesh. JAX's usual way, by a mesh, would refuse any program
that names two meshes or only an abstract one, even where nothing of ours is sharded.
"""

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

from blocksparse._backends.jax import library, local, private
from blocksparse._backends.jax.call import UNNAMED, Axes, Call, cut_as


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


def _grid(call: Call, operands: Sequence[Any], devices: int) -> _Grid:
    """Follows the operand that is cut into most pieces, so far as all the others can be too."""
    inputs = call.named(operands)
    axes = call.input_axes(inputs)
    most_pieces = dict.fromkeys(call.separable_axes(), 0)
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


def _partitioned(call: Call, devices: Sequence[Any], *operands: Any) -> Sequence[jax.Array]:
    # Without a mesh, a device cannot add its term of an output to the others'. So such an output
    # keeps the axis, with each term at the start of its piece among zeros, and XLA sums it.
    summed = call.summed_axes(call.named(operands))
    output_axes = [
        tuple(kept.get(at, axis) for at, axis in enumerate(axes))
        for kept, axes in zip(summed, call.output_axes(call.named(operands)), strict=True)
    ]

    def run(_fingerprint: Any, *pieces: Any) -> tuple[jax.Array, ...]:
        sizes = call.sizes(call.named(pieces))

        def among_zeros(x: jax.Array, kept: dict[int, str]) -> jax.Array:
            widths = [(0, sizes[kept[at]] - 1 if at in kept else 0) for at in range(x.ndim)]
            return jnp.pad(x, widths) if kept else x

        return tuple(map(among_zeros, local.run(call, *pieces), summed))

    def partition(mesh: Any, arguments: Any, _: Any) -> tuple[Any, Callable[..., Any], Any, Any]:
        grid = _grid(call, arguments[1:], len(devices))
        input_axes = [(UNNAMED,), *call.input_axes(call.named(arguments[1:])).values()]
        outputs, inputs = (
            tuple(grid.sharding(axes, devices) for axes in arrays)
            for arrays in (output_axes, input_axes)
        )
        return mesh, run, outputs, inputs

    function = custom_partitioning(run)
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
    outputs = function(np.array([zlib.crc32(repr(identity).encode())], np.uint32), *operands)
    return [x.sum(tuple(kept), keepdims=True) for x, kept in zip(outputs, summed, strict=True)]


def lower(context: Any, operands: Sequence[Any], call: Call, devices: Sequence[Any]) -> Any:
    """Tilings go by a device's number in the program, so any `devices` of the right count serve."""
    rule = mlir.lower_fun(partial(_partitioned, call, tuple(devices)), multiple_results=True)
    return rule(private.lowering_on(devices, context), *operands)
