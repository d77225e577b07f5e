"""Says what each attention layer of a model computes."""

from typing import Any

from blocksparse._keras.layer import BlocksparseAttention
from blocksparse._keras.sparsify import choice


def _text(layer: Any) -> str:
    if not isinstance(layer, BlocksparseAttention):
        return "dense"
    texts = [] if layer._layout is None else [layer._text or repr(layer._layout)]
    texts += [f"tolerance={layer._tolerance}"] if layer._tolerance else []
    return ", ".join(texts) or "full"


def summary(model: Any) -> dict[str, str]:
    """Lists the attention layers of a model, at any depth, with what each one computes.

    Args:
        model: a built Keras 3 model or layer.

    Returns:
        A dict from each layer's path, as `sparsify` takes it in `layers`, to a short text: the
        layer's pattern and its `tolerance=t`, or "dense" for a layer that is not blocksparse's.
    """
    choice.check_model(model)
    return {choice.name_of(path): _text(path[-1]) for path in choice.attention_layers(model)}


summary.__module__ = "blocksparse.keras"
