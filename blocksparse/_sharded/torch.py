"""The exchange over `torch.distributed`: an all-to-all that runs in the background."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from blocksparse._backends.interface import Backend
from blocksparse._fused.arguments import LABELS
from blocksparse._layout.partition import Partition
from blocksparse._sharded.devices import Arrival, Compute, Convert, Devices, Pieces


class _Route(NamedTuple):
    """The rows that one process sends and receives."""

    sent: Tensor  # receiver after receiver
    offered: Tensor  # the distinct ones among them
    places: Tensor  # of each sent row among those
    sent_counts: list[int]
    received_counts: list[int]


def _route(partition: Partition, rank: int, device: torch.device) -> _Route:
    deal, size = partition._deal, partition._layout.block_size
    blocks = deal.sent(rank)
    sent = (blocks.indices[:, None].astype(np.int64) * size + np.arange(size)).ravel()
    senders = deal.received(rank) // deal.blocks.shape[1]
    counts = np.diff(blocks.indptr), np.bincount(senders, minlength=partition._count)
    with torch.inference_mode(False):  # a later training step keeps them too
        rows = [
            torch.tensor(x, device=device) for x in (sent, *np.unique(sent, return_inverse=True))
        ]
    return _Route(*rows, *((size * x).tolist() for x in counts))


class _Transfer:
    """One tensor's rows on their way, or their gradients on the way back. Rows come first here."""

    def __init__(self, route: _Route, group: Any) -> None:
        self.route, self._group = route, group

    def start(self, rows: Tensor, sent_counts: list[int], received_counts: list[int]) -> None:
        arriving = rows.new_empty(sum(received_counts), *rows.shape[1:])
        # As bytes, since not every backend takes every type.
        buffers = (x.unsqueeze(-1).view(torch.uint8) for x in (arriving, rows.contiguous()))
        work = dist.all_to_all_single(*buffers, received_counts, sent_counts, self._group, True)
        self._pending = work, arriving

    def wait(self) -> Tensor:
        work, arrived = self._pending
        del self._pending
        work.wait()
        return arrived


class _Send(torch.autograd.Function):
    """Autograd runs the steps between this and `_Receive` between their gradients too."""

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, x: Tensor) -> Tensor:
        ctx.transfer, route = transfer, transfer.route
        rows = x.index_select(1, route.sent).swapaxes(0, 1)
        transfer.start(rows, route.sent_counts, route.received_counts)
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        route, terms = ctx.transfer.route, ctx.transfer.wait().swapaxes(0, 1)
        total = gradient.index_select(1, route.offered).float()
        # A row may come from several processes, and a GPU would add those up in any order.
        for places, part in zip(
            route.places.split(route.sent_counts), terms.split(route.sent_counts, 1), strict=True
        ):
            if len(places):
                total.index_add_(1, places, part.float())
        # In place, since this is the fused op's new gradient of a view that only we hold.
        return None, gradient.index_copy_(1, route.offered, total.to(gradient.dtype))


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, sent: Tensor) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait().swapaxes(0, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        route = ctx.transfer.route
        ctx.transfer.start(gradient.swapaxes(0, 1), route.received_counts, route.sent_counts)
        return None, None


class _ConcatenateOnHugePages(torch.autograd.Function):
    """NumPy asks for them, and PyTorch does not. A step under a window is then 8% faster."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, received: Tensor) -> Tensor:
        ctx.counts = own.shape[1], received.shape[1]
        memory = np.empty((len(own), sum(ctx.counts), *own.shape[2:]), f"i{own.element_size()}")
        return torch.cat([own, received], 1, out=torch.from_numpy(memory).view(own.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split(ctx.counts, 1)


def _local(pieces: Pieces) -> Pieces:
    for name, x in pieces.items():
        if hasattr(x, "to_local"):
            raise TypeError(
                f"{LABELS.get(name, name)} must be this device's own rows, got a DTensor; pass "
                "its to_local(), or give DTensors to attention"
            )
    return pieces


def _description(name: str, x: Tensor) -> str:
    has_gradient = x.requires_grad and torch.is_grad_enabled()
    kind = str(x.dtype).removeprefix("torch.")
    return f"{LABELS.get(name, name)} {kind}{list(x.shape)}{' with a gradient' * has_gradient}"


class Processes(Devices):
    def __init__(self, to: Backend, partition: Partition, group: Any) -> None:
        super().__init__(to, partition)
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a torch.distributed group that has this process, such as "
                f"mesh.get_group(name), got {group!r}"
            )
        self._group = group
        self.count, self.index, self.name = 1, 0, "a program without init_process_group"
        if dist.is_initialized():
            self.count, self.index = dist.get_world_size(group), dist.get_rank(group)
            self.name = "the process group"

    def exchange(self, x: Tensor) -> tuple[Tensor, Arrival]:
        route = self.partition._once(
            (_route, self.index, x.device), lambda: _route(self.partition, self.index, x.device)
        )
        transfer = _Transfer(route, self._group)
        sent = _Send.apply(transfer, x)
        return sent, lambda: _Receive.apply(transfer, sent)

    def concatenate(self, own: Tensor, received: Tensor) -> Tensor:
        if own.is_cpu and own.numel():
            return _ConcatenateOnHugePages.apply(own, received)
        return torch.cat([own, received], 1)

    def run(self, convert: Convert, compute: Compute) -> Sequence[Tensor]:
        if torch.compiler.is_dynamo_compiling():  # a graph cannot wait for the others' answers
            return torch.compiler.disable(self.run)(convert, compute)
        try:
            pieces = self.checked(_local(convert()))
        except (TypeError, ValueError) as error:
            self._tell_all(str(error), "")
            raise
        layout = f"a layout with the digest {self.partition._layout._digest.hex()[:16]}"
        call = ", ".join([*(_description(*x) for x in pieces.items()), layout])
        errors, calls = zip(*self._tell_all("", call), strict=True)
        for rank, message in enumerate(errors):
            if message:
                raise ValueError(f"on device {rank}, {message}")
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise ValueError(
                    "all devices must pass the same partition, and pieces of the same shapes and "
                    f"types. Device 0 has {calls[0]}. Device {rank} has {other}."
                )
        return compute(pieces)

    def _tell_all(self, error: str, call: str) -> list[tuple[str, str]]:
        """And hears what each has to tell."""
        told = [(error, call)] * self.count
        if self.count > 1:
            dist.all_gather_object(told, (error, call), self._group)
        return told
