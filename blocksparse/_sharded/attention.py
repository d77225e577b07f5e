"""`sharded_attention`: each device attends to its own keys and to those that it receives."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor, untraced
from blocksparse._fused import arguments
from blocksparse._fused.attention import attention
from blocksparse._fused.merge import merge
from blocksparse._layout.partition import Partition
from blocksparse._sharded.devices import Devices, Pieces
from blocksparse._structure.dealing import Keys

_OF_KEYS = ("k", "v", "key_mask", "k_segments")  # the pieces that travel
_OPTIONS = {
    name: x.default
    for name, x in inspect.signature(attention).parameters.items()
    if x.kind is x.KEYWORD_ONLY
}
_IN_THE_LAYOUT = "put it into the layout, so that the partition can allow for it"
_WAYS_OUT = {
    "causal": _IN_THE_LAYOUT,
    "mask": _IN_THE_LAYOUT,
    "cu_seqlens": "tell packed documents apart with segment_ids",
    "q_offset": "the partition knows every token's position",
    "k_offset": "the partition knows every token's position",
}
_LET_THE_FRAMEWORK_SHARD = "attention takes it with a sharded length, as a DTensor or under jax.jit"


def _devices(q: Tensor, partition: Partition, group: Any) -> Devices:
    to = backend_of(q)
    if isinstance(q, getattr(sys.modules.get("torch"), "Tensor", ())):
        from blocksparse._sharded.torch import Processes

        return Processes(to, partition, group)
    if isinstance(q, getattr(sys.modules.get("jax"), "Array", ())):
        from blocksparse._sharded.jax import MeshAxis

        return MeshAxis(to, partition, group)
    from blocksparse._sharded.tensorflow import Replicas

    return Replicas(to, partition, group)


def _refuse(options: Mapping[str, Any]) -> None:
    """Those of `attention` may still be given with the values that turn them off."""
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(f"sharded_attention() got an unexpected keyword argument '{name}'")
        is_off = isinstance(value, (int, float, type(None))) and value == _OPTIONS[name]
        if not is_off and name != "seed":  # which does nothing without dropout
            way_out = _WAYS_OUT.get(name, _LET_THE_FRAMEWORK_SHARD)
            raise ValueError(f"sharded_attention cannot take {name}; {way_out}")


def _check_ranks(devices: Devices, pieces: Pieces) -> None:
    for name, x in pieces.items():
        axes = ["batch", "rows", "heads", "size"][: 4 if name in ("q", "k", "v") else 2]
        shape = devices.to.shape(x)
        if shape is None or len(shape) != len(axes):
            label = arguments.LABELS.get(name, name)
            raise ValueError(f"{label} must have shape [{', '.join(axes)}], got {x.shape}")


def _attend(
    devices: Devices, pieces: Pieces, sink_logits: Tensor, options: Mapping[str, Any]
) -> Sequence[Tensor]:
    def attend_to(keys: Keys, of_keys: Pieces, sink_logits: Tensor) -> tuple[Tensor, Tensor]:
        has_segments = "k_segments" in of_keys
        return devices.attention(
            keys,
            pieces["q"],
            of_keys["k"],
            of_keys["v"],
            key_mask=of_keys.get("key_mask"),
            segment_ids=(pieces["q_segments"], of_keys["k_segments"]) if has_segments else None,
            sink_logits=sink_logits,
            return_lse=True,
            **options,
        )

    deal, own = devices.partition._deal, {x: pieces[x] for x in _OF_KEYS if x in pieces}
    if deal.needs.nnz == 0:
        return attend_to("own", own, sink_logits)
    arrivals = {}
    for name in own:
        own[name], arrivals[name] = devices.exchange(own[name])
    if not deal.gains_from_overlap:
        both = {name: devices.concatenate(own[name], wait()) for name, wait in arrivals.items()}
        return attend_to("all", both, sink_logits)
    first = attend_to("own", own, sink_logits)
    return merge([first, attend_to("received", {x: wait() for x, wait in arrivals.items()}, None)])


@untraced
def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    partition: Partition,
    *,
    group: Any = None,
    tolerance: float = 0.0,
    scale: Tensor = None,
    key_mask: Tensor = None,
    segment_ids: Tensor = None,
    softcap: float | None = None,
    sink_logits: Tensor = None,
    return_lse: bool = False,
    **others: Any,
) -> Tensor:
    """Computes attention over one sequence that is split across several devices.

    Every device must call it, and run its backward pass. Each passes its own tokens, which are
    `partition.positions[device]`. Only the keys that the layout needs are sent between devices.

    Args:
        q: this device's queries, `[batch, local_length, heads, d]`.
        k: its keys, `[batch, local_length, kv_heads, d]`.
        v: its values, `[batch, local_length, kv_heads, dv]`.
        partition: the result of `layout.partition(number of devices)`.
        group: in PyTorch, a `torch.distributed` group, by default all processes. In JAX, the name
            of a mesh axis of `jax.shard_map`. Under `tf.distribute`, omit it.
        tolerance: the share of its softmax weight that a query may skip. Forward only.
        scale: the factor on the scores; `d ** -0.5` by default.
        key_mask: bool or int `[batch, local_length]`, non-zero for real keys and 0 for padding.
        segment_ids: int `[batch, local_length]`. Tokens attend only to tokens with the same id.
        softcap: turns a scaled score `s` into `softcap * tanh(s / softcap)`.
        sink_logits: `[heads]`, one extra logit in each softmax. Pass the same on every device.
        return_lse: whether to also return the log-sum-exp of each query's scores.
        others: the other options of `attention` are not supported, and raise `ValueError` unless
            they have their default values. Put a causal mask into the layout.

    Returns:
        This device's part of the output of `attention`, `[batch, local_length, heads, dv]`. With
        `return_lse`, a pair of that and the log-sum-exp, float32 `[batch, local_length, heads]`.
    """
    if not isinstance(partition, Partition):
        raise TypeError(
            f"partition must be a Partition, got {type(partition).__name__}; pass "
            "layout.partition(number of devices)"
        )
    devices = _devices(q, partition, group)
    to, poison = devices.to, None

    def convert() -> Pieces:
        nonlocal poison
        _refuse(others)
        if devices.count != partition._count:
            raise ValueError(
                f"partition is for {partition._count} devices, but {devices.name} has "
                f"{devices.count}"
            )
        pieces = to.dense_inputs(q, k, v)
        if key_mask is not None:
            pieces["key_mask"], poison = to.flags_and_poison("key_mask", key_mask)
        if segment_ids is not None:
            pieces |= arguments.segment_inputs(to, segment_ids)
        _check_ranks(devices, pieces)
        return pieces

    # If each part leaves out at most the share `tolerance` of its weight, so does the whole.
    options = {"tolerance": tolerance, "scale": scale, "softcap": softcap}
    results = devices.run(convert, lambda pieces: _attend(devices, pieces, sink_logits, options))
    if poison is not None:
        results = [to.poisoned(x, poison) for x in results[: 2 if return_lse else 1]]
    return (results[0], results[1]) if return_lse else results[0]
