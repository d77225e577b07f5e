"""What a framework supplies to exchange keys, and the checks of pieces that all share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blocksparse._backends.interface import Backend, Tensor
from blocksparse._fused.arguments import LABELS
from blocksparse._fused.attention import attention
from blocksparse._layout.partition import Partition
from blocksparse._structure.dealing import Keys

Pieces = Mapping[str, Tensor]  # this device's rows, along the second axis, by the op's names
Convert = Callable[[], Pieces]  # checks the arguments, but for their lengths
Compute = Callable[[Pieces], Sequence[Tensor]]
Arrival = Callable[[], Tensor]  # waits for received rows


class Devices(ABC):
    """Those that share the sequence, as one of them sees them."""

    count: int
    index: Any  # of this device
    name: str  # for messages

    def __init__(self, to: Backend, partition: Partition) -> None:
        self.to, self.partition = to, partition

    @abstractmethod
    def exchange(self, x: Tensor) -> tuple[Tensor, Arrival]:
        """Starts to send the rows of `x` that others need, and gives `x` to be used from then on.

        The rows that arrive are those of `Deal.received`. Any others may follow them, up to the
        most that a device receives. Their gradients go back, and are summed in a fixed order.
        """

    @abstractmethod
    def concatenate(self, own: Tensor, received: Tensor) -> Tensor: ...

    def attention(self, keys: Keys, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Under this device's layout for those keys."""
        layout = self.partition._layout_of(self.index, keys)
        if layout.shape[1] == layout.shape[2] != k.shape[1]:  # it is square by chance
            options["q_offset"] = 0
        return attention(q, k, v, layout, **options)

    def run(self, convert: Convert, compute: Compute) -> Sequence[Tensor]:
        """Computes only if every device's arguments are sound, and else fails on every device."""
        return compute(self.checked(convert()))

    def checked(self, pieces: Pieces) -> Pieces:
        rows = self.partition._rows
        for name, x in pieces.items():
            if x.shape[1] != rows:
                raise ValueError(
                    f"{LABELS.get(name, name)} must have this device's {rows:,} rows of the "
                    f"sequence, those of partition.positions[device], got {x.shape[1]:,}"
                )
        return pieces
