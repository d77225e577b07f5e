"""Finds the layers of a model that are to become sparse."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from blocksparse._keras import private, stock
from blocksparse._keras.layer import BlocksparseAttention
from blocksparse._keras.sparsify import hub

Path = tuple[Any, ...]  # the layers from the model down to one of them

_UNKNOWN_SIZE = 16  # for a trace, which computes nothing


def _paths(path: Path) -> Iterator[Path]:
    for layer in private.sublayers(path[-1]):
        yield (*path, layer)
        yield from _paths((*path, layer))


def name_of(path: Path) -> str:
    return "/".join(x.name for x in path[1:])


def _names(paths: Sequence[Path]) -> str:
    return ", ".join(map(name_of, paths[:8])) + (", ..." if len(paths) > 8 else "")


def _is_refused(path: Path) -> bool:
    """Some of KerasHub's attention classes only wrap Keras's, which we can take."""
    kinds = *stock.KINDS, BlocksparseAttention
    return hub.is_other_attention(path[-1]) and not any(
        isinstance(x[-1], kinds) for x in _paths(path)
    )


def _inputs(model: Any) -> list[Any]:
    if getattr(model, "inputs", None):
        specs = [model.inputs[0] if isinstance(model, keras.Sequential) else model.input]
    else:  # a subclass knows the shapes that it was built for, and no types
        config = model.get_build_config()
        shapes = config["shapes_dict"].values() if "shapes_dict" in config else config.values()
        specs = keras.tree.map_shape_structure(keras.KerasTensor, list(shapes))
    return keras.tree.map_structure(
        lambda x: keras.KerasTensor([_UNKNOWN_SIZE if n is None else n for n in x.shape], x.dtype),
        specs,
    )


def _attends_to_itself(query: Any, value: Any, key: Any = None, *_: Any, **__: Any) -> bool | None:
    """None where two tensors of one length may be the same tokens, or may not."""
    if value is query or key is query:
        return True
    return None if query.shape[1] == value.shape[1] else False


def _trace(model: Any, layers: Sequence[Any]) -> dict[int, set[bool | None]]:
    """What `_attends_to_itself` says of all calls, by the layer's id."""
    found: dict[int, set[bool | None]] = {id(x): set() for x in layers}

    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        found[id(self)].add(_attends_to_itself(*args, **kwargs))
        return keras.layers.Layer.__call__(self, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for x in layers:
            spy = type(type(x).__name__, (type(x),), {"__call__": noting})
            stack.enter_context(private.as_class(x, spy))
        # Not the model's own method, which may know the shapes without running its layers.
        keras.Operation.compute_output_spec(model, *_inputs(model))
    return found


def _self_attention(model: Any, paths: Sequence[Path]) -> list[Path]:
    def cannot_tell(some: Sequence[Path], reason: str) -> ValueError:
        return ValueError(
            f"cannot tell whether {name_of(some[0])} attends to itself, since {reason}. Pass "
            f"layers=, with names or globs for those that are to be sparse among {_names(paths)}"
        )

    try:
        calls = _trace(model, [x[-1] for x in paths])
    except Exception as error:  # any that the model's own code raises
        raise cannot_tell(paths, "the model cannot be traced on the shapes it knows") from error
    if unclear := [x for x in paths if calls[id(x[-1])] not in ({True}, {False})]:
        reasons = [
            "the model's call does not reach it",
            "its query and value are different tensors that may be as long",
            "it is called in more than one way",
        ]
        raise cannot_tell(unclear, reasons[min(len(calls[id(unclear[0][-1])]), 2)])
    return [x for x in paths if calls[id(x[-1])] == {True}]


def _matching(paths: Sequence[Path], globs: Any) -> list[Path]:
    globs = [globs] if isinstance(globs, str) else globs
    if not isinstance(globs, list | tuple) or not all(isinstance(x, str) for x in globs):
        raise TypeError(f"layers must be a glob or a list of them, got {globs!r}")
    chosen = set()
    for glob in globs:
        if not (own := {id(x[-1]) for x in paths if fnmatch.fnmatchcase(name_of(x), glob)}):
            raise ValueError(f"layers has {glob!r}, which matches none of {_names(paths)}")
        chosen |= own
    return [x for x in paths if id(x[-1]) in chosen]


def check_model(model: Any) -> None:
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model must be a Keras 3 model or layer, got {type(model).__name__}")
    if not model.built:
        raise ValueError("model must be built, so that it has its layers; call it once")


def _is_sparse(path: Path) -> bool:
    return isinstance(path[-1], BlocksparseAttention)


def attention_layers(model: Any) -> list[Path]:
    """A layer that is shared has several paths."""
    kinds = *stock.KINDS, BlocksparseAttention
    return [x for x in _paths((model,)) if isinstance(x[-1], kinds) or _is_refused(x)]


def choose(model: Any, globs: Any) -> list[Path]:
    paths = attention_layers(model)
    if paths and globs is not None:
        paths = _matching(paths, globs)
    sparse, paths = [x for x in paths if _is_sparse(x)], [x for x in paths if not _is_sparse(x)]
    if refused := [x for x in paths if _is_refused(x)]:
        raise ValueError(
            f"{name_of(refused[0])} is KerasHub's {type(refused[0][-1]).__name__}, which has its "
            "own way to attend; only MultiHeadAttention, CachedMultiHeadAttention and "
            "GroupQueryAttention can be made sparse. To leave it dense, name the others in layers="
        )
    chosen = _self_attention(model, paths) if paths and globs is None else paths
    if sparse and not chosen:
        raise ValueError(
            f"{model.name} is already sparse in {_names(sparse)}. For other settings, build the "
            "dense model again, copy the weights with set_weights, and sparsify that"
        )
    if not chosen:
        raise ValueError(
            f"{model.name} has no MultiHeadAttention or GroupQueryAttention that attends to itself"
            + (f"; to take any of {_names(paths)} all the same, pass layers=" if paths else "")
        )
    return chosen
