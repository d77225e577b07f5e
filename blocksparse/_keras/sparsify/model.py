"""The public function."""

from collections.abc import Sequence
from typing import Any

from blocksparse._keras import private
from blocksparse._keras.sparsify import choice, conversion, hosts


def sparsify(
    model: Any, pattern: Any = None, *, layers: str | Sequence[str] | None = None, **options: Any
) -> Any:
    """Converts the self-attention layers of a built model to sparse attention, in place.

    Each `MultiHeadAttention` or `GroupQueryAttention` becomes a `BlocksparseAttention` that uses
    the same variables. If an error is raised, the model is unchanged.

    Args:
        model: the outermost Keras 3 model or layer, with its dense weights already loaded.
        pattern: a pattern, a pattern's text, or a `Layout`. Optional if you pass a `tolerance`.
        layers: one or more globs that select attention layers by their paths, such as
            "block_1/attention". By default, the model is traced to find its self-attention.
        options: `tolerance`, `max_length`, `block_size`, `reorder` and `left_padding`, as for
            `BlocksparseAttention`. A pattern needs `max_length`.

    Returns:
        `model`.
    """
    choice.check_model(model)
    if unknown := sorted(options.keys() - set(conversion.OPTIONS)):
        raise TypeError(f"options may be {', '.join(conversion.OPTIONS)}, got {unknown}")
    if pattern is None and not options.get("tolerance"):
        raise ValueError("pass a pattern, a tolerance or both; with neither, nothing is sparse")
    paths, twins = choice.choose(model, layers), {}
    for path in paths:
        try:
            twins[id(path[-1])] = path[-1], conversion.twin_of(path[-1], pattern, options)
        except ValueError as error:
            raise ValueError(f"{choice.name_of(path)}: {error}") from None
    for layer, twin in twins.values():
        conversion.convert(layer, twin)
    for host in {id(x): x for path in paths for x in path[:-1]}.values():
        hosts.mark(host)
        private.forget_compiled_functions(host)
    return model


sparsify.__module__ = "blocksparse.keras"
