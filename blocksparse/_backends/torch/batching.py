"""An op under `torch.vmap`, by the names of its operands' axes."""

from collections.abc import Callable, Mapping, Sequence

import torch

from blocksparse._backends.ops import Op, Operand
from blocksparse._backends.torch.calls import Attributes, empty_outputs


def _has_batch(operand: Operand) -> bool:
    return operand.axes[:1] in (("batch",), ("batch?",))


def _sums_over_batch(op: Op, stacked: Mapping[str, torch.Tensor]) -> bool:
    """As the gradient of an input that the samples share does. It would mix the mapped elements."""
    return any(
        x.axes[0] == "batch?" and stacked[name.removeprefix("d_")].shape[1] != stacked["q"].shape[1]
        for name, x in op.outputs.items()
    )


def mapped(
    op: Op,
    call: Callable[[dict[str, torch.Tensor]], list[torch.Tensor]],
    inputs: Mapping[str, torch.Tensor],
    attributes: Attributes,
    dims: Sequence[int | None],
    count: int,
) -> list[torch.Tensor]:
    """The outputs, with the mapped axis first. One call does it if that axis can join the batch."""
    varying = {name for name, dim in zip(inputs, dims, strict=True) if dim is not None}
    stacked = {
        name: x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0)
        for (name, x), dim in zip(inputs.items(), dims, strict=True)
    }
    if count == 0:
        one = {name: x.new_empty(x.shape[1:]) for name, x in stacked.items()}
        return [x.expand(0, *x.shape) for x in empty_outputs(op, one, attributes)]

    batched = {name for name in inputs if _has_batch(op.inputs[name]) and stacked[name].ndim > 1}
    if not (batched and varying <= batched) or _sums_over_batch(op, stacked):
        results = [
            call({name: stacked[name][i] if name in varying else x for name, x in inputs.items()})
            for i in range(count)
        ]
        return [torch.stack(parts) for parts in zip(*results, strict=True)]

    batch = next(x.shape[1] for name, x in stacked.items() if name in batched)

    def fold(name: str) -> torch.Tensor:
        x = stacked[name]
        if op.inputs[name].axes[0] == "batch?" and x.shape[1] == 1:
            x = x.expand(count, batch, *x.shape[2:])
        return x.flatten(0, 1)

    folded = {name: fold(name) if name in batched else x for name, x in inputs.items()}
    if "seed" in folded and "batch_indices" not in folded:  # each element draws as it would alone
        folded["batch_indices"] = torch.arange(batch, device=folded["seed"].device).repeat(count)
    return [x.unflatten(0, (count, batch)) for x in call(folded)]
