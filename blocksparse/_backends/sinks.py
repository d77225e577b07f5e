"""`sink_logits` as an op of its own, which joins them to the fused op's result."""

from collections.abc import Mapping, Sequence

from blocksparse._backends.interface import Backend, Tensor
from blocksparse._backends.ops import MERGE_ATTRIBUTES, MERGE_LABELS, MERGE_SINK


def apart(to: Backend, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    """The fused op's own inputs, and the sinks."""
    others = {name: x for name, x in inputs.items() if name != "sink_logits"}
    logits = inputs["sink_logits"]
    if "tolerance" in others:
        # Only this sum of no logits lets the fused op refuse their gradient.
        others["tolerance"] = to.total(to.flatten(logits)[:0]) + others["tolerance"]
    return others, logits


def join(to: Backend, result: Sequence[Tensor], logits: Tensor) -> Sequence[Tensor]:
    """`(out, lse)` with one more score for each head, whose value is 0."""
    inputs = {"out_a": result[0], "lse_a": result[1], "sink_logits": logits}
    return to.run(MERGE_SINK, inputs, MERGE_ATTRIBUTES, MERGE_LABELS, 2)
