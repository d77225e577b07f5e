"""Turns one of Keras's attention layers into ours.

The layer stays the same object with the same weights, so each graph, list and optimizer that
refers to it goes on working.
"""

from typing import Any

from blocksparse._keras import private, stock
from blocksparse._keras.attributes import Attribute
from blocksparse._keras.layer import BlocksparseAttention
from blocksparse._keras.sparsify import hub

# Of the constructor. The others are the layer's own.
OPTIONS = "block_size", "max_length", "reorder", "left_padding", "tolerance"


def twin_of(layer: Any, pattern: Any, options: dict[str, Any]) -> BlocksparseAttention:
    """What `layer` would become, without weights. All that can fail does so here."""
    if hub.is_cached(layer):
        found, _ = stock.read(layer, pattern, type(layer))
        return hub.CachedBlocksparseAttention(**found | options)
    return BlocksparseAttention(**stock.read(layer, pattern)[0] | options)


def convert(layer: Any, twin: Any) -> None:
    if twin.dropout:
        vars(twin)["_seed_generator"] = private.seed_generator(layer)
    private.turn_into(layer, twin)
    for name in list(vars(layer)):
        if isinstance(getattr(type(layer), name, None), Attribute):
            del vars(layer)[name]
    for projection in private.projections(layer).values():
        projection.supports_masking = True
        private.never_recompute(projection)


def settings_of(layer: Any) -> dict[str, Any] | None:
    """The options that make such a layer again, or None if it cannot have come from `convert`."""
    if type(layer) not in (BlocksparseAttention, hub.CachedBlocksparseAttention):
        return None
    config = layer.get_config()
    return {name: config[name] for name in ("pattern", "rules", *OPTIONS)}
