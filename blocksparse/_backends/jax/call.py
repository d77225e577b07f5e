"""All that is static in a call of an op, and what its operands' named axes allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blocksparse import _kernels
from blocksparse._backends.ops import OPS, Op
from blocksparse._backends.pieces import (
    BATCH,
    HEADS,
    QUERIES,
    UNNAMED,
    Axes,
    cut_as,
    unless_broadcast,
)

_TABLE_TYPES = ("uint8", "uint32")

Arrays = Mapping[str, Any]  # by an op's names for them; anything with a shape and a dtype


def halves(x: Any) -> Any:
    """int64 values as int32 [..., 2], since JAX has no int64 by default."""
    if isinstance(x, np.ndarray):
        return np.asarray(x, np.int64, order="C")[..., None].view(np.int32)
    high = x >> 32 if x.dtype.itemsize == 8 else jnp.where(x < 0, -1, 0)
    return jnp.stack([x.astype(jnp.int32), high.astype(jnp.int32)], axis=-1)


@dataclass(frozen=True)
class Call:
    op: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]
    allow_tf32: bool
    # For each `vmap`, outermost first, the inputs with a leading axis for it. Outputs have all.
    mapped: tuple[tuple[str, ...], ...] = ()
    is_for_own_gpus: bool = False  # it is being compiled for those of this process

    @property
    def described(self) -> Op:
        return OPS[self.op]

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inputs, operands, strict=True))

    def without_outer_map(self) -> "Call":
        return replace(self, mapped=self.mapped[1:])

    def leading_axes(self, name: str | None = None) -> Axes:
        """Those that `vmap` has put before an input's own axes, or before an output's."""
        levels = enumerate(self.mapped)
        return tuple(f"mapped{at}" for at, names in levels if name is None or name in names)

    def _names_of(self, axes: Sequence[str], shape: Sequence[Any], inputs: Arrays) -> Axes:
        """Block ids are sharded like the heads of q or of k, and like the rows of q."""

        def name_of(axis: str, size: Any) -> str:
            if axis == "block_heads":
                return HEADS if size == inputs["q"].shape[-2] else "kv_heads"
            return QUERIES if axis == "block_rows" and size == inputs["q"].shape[-3] else axis

        return tuple(map(name_of, unless_broadcast(axes, shape), shape))

    def input_axes(self, inputs: Arrays) -> dict[str, Axes]:
        """A name for each axis of each array. One that is broadcast has none."""

        def axes_of(name: str, shape: Sequence[Any]) -> Axes:
            axes = [*self.leading_axes(name), *self.described.inputs[name].axes]
            axes += [UNNAMED] * (len(shape) - len(axes))  # an integer's two halves
            return self._names_of(axes, shape, inputs)

        return {name: axes_of(name, x.shape) for name, x in inputs.items()}

    def output_axes(self, inputs: Arrays) -> list[Axes]:
        outputs = zip(self.described.outputs.values(), self.output_types(inputs), strict=True)
        return [
            self._names_of((*self.leading_axes(), *x.axes), y.shape, inputs) for x, y in outputs
        ]

    def output_types(self, inputs: Arrays) -> list[jax.ShapeDtypeStruct]:
        """Sizes may be symbolic."""
        sizes, own = dict[str, Any](), {}
        for name, x in inputs.items():
            leading = self.leading_axes(name)
            sizes |= zip(leading, x.shape, strict=False)
            own[name] = (x.dtype.name, x.shape[len(leading) :])
        before = [sizes[axis] for axis in self.leading_axes()]
        return [
            jax.ShapeDtypeStruct((*before, *shape), jnp.dtype(dtype))
            for dtype, shape in self.described.output_specs(own, dict(self.attributes))
        ]

    def sizes(self, inputs: Arrays) -> dict[str, Any]:
        """By the names of the inputs' axes."""
        return {
            axis: size
            for name, axes in self.input_axes(inputs).items()
            for axis, size in zip(axes, inputs[name].shape, strict=True)
        }

    def separable_axes(self) -> set[str]:
        """The axes along which the op on a piece of the inputs gives that piece of the outputs.

        For an output that is broadcast along one, it gives a term of the output instead.
        """
        outputs = self.described.outputs.values()
        in_all = set.intersection(*({cut_as(a.rstrip("?")) for a in x.axes} for x in outputs))
        return {BATCH, HEADS} & in_all | set(self.leading_axes())

    def index_lengths(self, inputs: Arrays) -> dict[str, Any]:
        """The inputs that must count along an axis for it to be separable, with their lengths.

        Where an argument has axes but none is named, nothing says how it bears on a sample or a
        head. It may go by their numbers, as random draws do, and cutting would renumber them.
        """
        operands = (self.described.inputs[x] for x in self.inputs)
        if not any(set(x.axes) == {UNNAMED} and x.type not in _TABLE_TYPES for x in operands):
            return {}
        sizes = self.sizes(inputs)
        return {f"{axis}_indices": sizes[axis] for axis in self.separable_axes()}

    def check(self, inputs: Arrays, labels: Mapping[str, str]) -> None:
        """Raises what the op would, so far as sizes are known."""
        _kernels.infer(self.op, views(inputs), dict(self.attributes), labels)


def views(inputs: Arrays) -> dict[str, tuple[str, list[int], int]]:
    """As the op sees them, without memory."""

    def view(x: Any) -> tuple[str, list[int], int]:
        shape = [size if isinstance(size, int) else -1 for size in x.shape]
        return ("int64", shape[:-1], 0) if x.dtype == np.int32 else (x.dtype.name, shape, 0)

    return {name: view(x) for name, x in inputs.items()}
