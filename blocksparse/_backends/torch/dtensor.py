"""The ops on `DTensor`: each device runs its piece of a call, by the placements of `q`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from blocksparse._backends import pieces
from blocksparse._backends.ops import OPS, Op
from blocksparse._backends.pieces import BATCH, HEADS, QUERIES, Axes, cut_as
from blocksparse._backends.torch import calls, operators
from blocksparse._backends.torch.backend import PyTorch


class _Cut(NamedTuple):
    """Of one axis of the call."""

    mesh_axes: tuple[int, ...]
    pieces: int
    size: int
    start: int  # of this device's piece
    length: int


def _cut(mesh: Any, mesh_axes: Sequence[int], size: int) -> _Cut:
    """As `DTensor` does it: like `torch.chunk`, along one axis of the mesh after the other."""
    start, count, place = 0, size, mesh.get_coordinate()
    for at in mesh_axes:
        step = -(-count // mesh.size(at))
        skipped = min(count, step * place[at])
        start, count = start + skipped, min(step, count - skipped)
    return _Cut(
        tuple(mesh_axes), math.prod([mesh.size(at) for at in mesh_axes]), size, start, count
    )


def _check_whole(
    op: str,
    inputs: Mapping[str, torch.Tensor],
    attributes: Mapping[str, Any],
    labels: Mapping[str, str],
) -> None:
    """On every device alike. The pieces of a bad call may be sound on some devices, or on all."""
    if not torch.compiler.is_dynamo_compiling():
        calls.check(op, inputs, attributes, labels)
        return
    # The compiler cannot trace native code, but the operator checks meta tensors as it is traced.
    without_data = {
        name: torch.empty(x.size(), dtype=x.dtype, device="meta") for name, x in inputs.items()
    }
    operators.call(op, without_data, attributes, labels)


def _may_lack_q_offset(inputs: Mapping[str, torch.Tensor], attributes: Mapping[str, Any]) -> bool:
    """Each piece gets one, which would hide that from the op. Symbolic lengths are unchecked."""
    if "k" not in inputs or "q_offset" in inputs or "q_bounds" in inputs:
        return False
    is_square = "q_len" in attributes and attributes["q_len"] == attributes["k_len"]
    needs_positions = is_square or attributes.get("causal", 0) == 1
    return needs_positions and inputs["q"].shape[1] != inputs["k"].shape[1]


def _can_cut(
    axis: str, cut: _Cut, inputs: Mapping[str, torch.Tensor], attributes: Mapping[str, Any]
) -> bool:
    if axis == QUERIES:
        if _may_lack_q_offset(inputs, attributes):
            return False
        units = pieces.query_units(cut.size, inputs, attributes)
        return units == cut.size or units % cut.pieces == 0
    if axis == HEADS:
        # A piece has whole key heads, or one key head that other pieces have too.
        kv_heads = inputs["k"].shape[2] if "k" in inputs else cut.size
        may_share = cut.pieces % kv_heads == 0 and not attributes.get("per_key_head")
        return cut.size % cut.pieces == 0 and (kv_heads % cut.pieces == 0 or may_share)
    return axis == BATCH


def _cuts(
    op: Op, inputs: Mapping[str, torch.Tensor], attributes: Mapping[str, Any]
) -> dict[str, _Cut]:
    name = next(iter(inputs))
    first, cuts = inputs[name], {}
    for at, axis in enumerate(op.inputs[name].axes):
        mesh_axes = [n for n, x in enumerate(first.placements) if type(x) is Shard and x.dim == at]
        cut = _cut(first.device_mesh, mesh_axes, first.shape[at])
        if mesh_axes and cut.size > 0 and _can_cut(cut_as(axis), cut, inputs, attributes):
            cuts[cut_as(axis)] = cut
    return cuts


def _redistributed(x: DTensor, placements: list[Any], of_gradient: list[Any]) -> DTensor:
    """Its gradient, which comes with the placements `of_gradient`, gets those of `x` again."""
    is_needless = list(x.placements) == placements == of_gradient
    return x if is_needless else x.redistribute(placements=placements)


class Distributed(PyTorch):
    """A plain tensor among the arguments is taken to be the same on all devices."""

    def __init__(self, first: DTensor) -> None:
        super().__init__(first.device)
        self._mesh = first.device_mesh

    def _distributed(self, x: torch.Tensor) -> DTensor:
        if isinstance(x, DTensor):
            return x
        return DTensor.from_local(x, self._mesh, [Replicate()] * self._mesh.ndim, run_check=False)

    def tensor(self, name: str, value: Any) -> torch.Tensor:
        if isinstance(value, DTensor) and value.device_mesh != self._mesh:
            raise ValueError(
                f"{name} must be on the mesh of q, {self._mesh}, got {value.device_mesh}"
            )
        return super().tensor(name, value)

    def cast(self, x: torch.Tensor, dtype: str) -> DTensor:
        """Every option comes through here, and may then meet any other in PyTorch's operations."""
        return self._distributed(super().cast(x, dtype))

    def readable(self, x: torch.Tensor) -> np.ndarray | None:
        is_whole = isinstance(x, DTensor) and all(p.is_replicate() for p in x.placements)
        return super().readable(x.to_local() if is_whole else x)

    def known_integers(self, value: Any) -> int | np.ndarray | None:
        """On the CPU too, where the op would refuse a bad offset on some of the devices only."""
        is_tensor = isinstance(value, torch.Tensor)
        return super().known_integers(self.readable(value) if is_tensor else value)

    def agreed_seed(self, seed: torch.Tensor) -> torch.Tensor:
        """Devices that repeat a piece of work must drop the same weights."""
        of_each = [Partial("max")] * self._mesh.ndim
        seeds = DTensor.from_local(seed, self._mesh, of_each, run_check=False)
        return seeds.redistribute(placements=[Replicate()] * self._mesh.ndim).to_local()

    def _placements(self, axes: Axes, cuts: Mapping[str, _Cut], elsewhere: Any) -> list[Any]:
        """`elsewhere` is for the mesh's axes that cut the call, but none of these axes."""
        placements = [Replicate()] * self._mesh.ndim
        for axis, cut in cuts.items():
            for at in cut.mesh_axes:
                placements[at] = Shard(axes.index(axis)) if axis in axes else elsewhere
        return placements

    def _piece(self, x: torch.Tensor, axes: Axes, cuts: Mapping[str, _Cut]) -> torch.Tensor:
        """The gradient of what several devices use is the sum of theirs."""
        # The compiler cannot read `requires_grad` or `shape` of a layout's constant tables.
        is_sharded = isinstance(x, DTensor) or (x.dtype.is_floating_point and x.requires_grad)
        sharded, sliced = [], []
        for at, axis in enumerate(axes):
            is_shared = axis == HEADS and axis in cuts and x.size(at) < cuts[axis].pieces
            sharded.append(axis if is_sharded and not is_shared else pieces.UNNAMED)
            if axis in cuts and sharded[at] != axis:
                sliced.append((at, cuts[axis]))
        if is_sharded:
            wanted = self._placements(tuple(sharded), cuts, Replicate())
            of_gradient = self._placements(tuple(sharded), cuts, Partial())
            x = _redistributed(self._distributed(x), wanted, of_gradient)
            x = x.to_local(grad_placements=of_gradient)
        for at, cut in sliced:
            size = x.size(at)
            x = x.narrow(at, cut.start * size // cut.size, -(-cut.length * size // cut.size))
        return x

    def _piece_of_call(
        self, op: Op, inputs: Mapping[str, torch.Tensor], cuts: Mapping[str, _Cut]
    ) -> dict[str, torch.Tensor]:
        own = {}
        for name, x in inputs.items():
            axes = pieces.unless_broadcast(op.inputs[name].axes, x.size())
            own[name] = self._piece(x, tuple(map(cut_as, axes)), cuts)
        for axis, cut in cuts.items():
            if axis == QUERIES and "q_offset" in op.inputs:
                start = torch.full((1,), cut.start, device=self._device)
                own.update(pieces.places_of_queries(torch, own, cut.size, start, cut.length))
            elif "seed" in own:  # dropout goes by the numbers of samples and heads
                end = cut.start + cut.length
                own[f"{axis}_indices"] = torch.arange(cut.start, end, device=self._device)
        return own

    def _whole(self, piece: torch.Tensor, cuts: Mapping[str, _Cut]) -> DTensor:
        """Of an output. Each has the first three axes of `q`, or evenly fewer rows or heads."""
        axes, shape = (BATCH, QUERIES, HEADS), list(piece.shape)
        for axis, cut in cuts.items():
            at = axes.index(axis)
            shape[at] = cut.size if shape[at] == cut.length else shape[at] * cut.pieces
        return DTensor.from_local(
            piece,
            self._mesh,
            self._placements(axes, cuts, None),
            run_check=False,
            shape=torch.Size(shape),
            stride=tuple([math.prod(shape[at + 1 :]) for at in range(len(shape))]),
        )

    def run(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        _check_whole(op, inputs, attributes, labels)
        described, first = OPS[op], next(iter(inputs.values()))
        cuts = _cuts(described, inputs, attributes)
        own = self._piece_of_call(described, inputs, cuts)
        results = super().run(op, own, attributes, labels, wanted)
        # An axis that could not be cut is sharded again, which moves nothing.
        kept = [x if type(x) is Shard and x.dim < 3 else Replicate() for x in first.placements]
        return [_redistributed(self._whole(x, cuts), kept, kept) for x in results]
