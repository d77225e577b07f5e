"""What each attention module of a model is for, from the model's own structure.

An attention function is given only its module. So a model that takes one of our names is surveyed,
and each of its attention modules keeps a `Place`. A hook adds what only the arguments of the
module's `forward` say.
"""

import collections
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from transformers import Cache, PreTrainedModel

from blocksparse._backends.torch.private import unhook
from blocksparse._transformers import private, settings
from blocksparse._transformers.masks.lazy import LazyMask

# The roles of an attention module.
CAUSAL = "causal"
TWO_WAY = "two-way"
CROSS = "cross-attention"
INDEXED = "it chooses its own keys"
UNALIGNED = "its keys are not its queries' tokens"

_PLACE = "_blocksparse_place"


@dataclasses.dataclass
class Place:
    """Pickles of whole models name this class and its fields."""

    name: str | None  # in `named_modules()`
    config: Any
    layer: int | None
    is_causal: bool
    is_cross: bool
    in_causal_model: bool = False
    parameters: tuple[str, ...] = ()  # of `forward`
    key_source: str | None = None  # the one of them that may bring another sequence
    takes_keywords: bool = False
    last_role: str | None = None  # in a call that was not compiled
    alias: str | None = None  # its name in the same model with a head, or without one
    has_indexer: bool = False
    masks_by_indices: bool = False

    @property
    def role(self) -> str:
        if not torch.compiler.is_compiling() and self.last_role is not None:
            return self.last_role
        if self.has_indexer:
            return INDEXED
        return CROSS if self.is_cross else CAUSAL if self.is_causal else TWO_WAY

    @property
    def implementation(self) -> str | None:
        return private.name_of(self.config)


class Inputs(NamedTuple):
    """What an attention module was given, and may not hand on."""

    mask: LazyMask | None = None
    has_cache: bool = False
    counts: torch.Tensor | None = None  # the mask of a module that has an indexer


def _functions(things: Iterable[Any]) -> list[Any]:
    unwrapped = (inspect.unwrap(x) for x in things if inspect.isfunction(x))
    return [x for x in unwrapped if inspect.isfunction(x)]


@functools.cache
def _names_of_class(kind: Any) -> frozenset[str]:
    """Those that the methods of a class of modules use, and the functions that they call."""
    own = [x for x in kind.__mro__ if x not in PreTrainedModel.__mro__]
    methods = _functions(f for x in own for f in vars(x).values())
    called = _functions(f.__globals__.get(name) for f in methods for name in f.__code__.co_names)
    return frozenset(name for f in (*methods, *called) for name in f.__code__.co_names)


def _global_names(module: Module) -> frozenset[str]:
    kind: Any = type(module)
    return _names_of_class(kind)


def uses_interface(module: Module) -> bool:
    return not private.INTERFACE.isdisjoint(_global_names(module))


def _says_cross(module: Module) -> bool:
    return getattr(module, "is_cross_attention", False) or (
        getattr(module, "is_decoder", False) and not getattr(module, "is_causal", False)
    )


def _makes_causal_mask(module: Module, config: Any) -> bool:
    """The config says which kind a model makes that can make both."""
    can = not private.CAUSAL_MASKS.isdisjoint(_global_names(module))
    return can and getattr(config, "is_decoder", True) and getattr(config, "is_causal", True)


def _is_declared_cross(name: str, module: Module, path: list[Any]) -> bool:
    declared = private.declared_cross_attention(path[0])
    if declared is None:
        return _says_cross(module)
    return any(
        getattr(x, "target_class", x) in [type(m) for m in (*path, module)]
        and f".{(getattr(x, 'layer_name', None) or name).strip('.')}." in f".{name}."
        for x in (declared if isinstance(declared, list) else [declared])
    )


def _place(name: str, module: Module, path: list[Module], layer: int) -> Place:
    """`path` leads from the nearest `PreTrainedModel` down to the module's parent."""
    config = getattr(module, "config", path[0].config)
    parameters = inspect.signature(type(module).forward).parameters
    names = tuple(parameters)[1:]
    source = next((x for x in private.KEY_SOURCES if x in names[1:]), None)
    if private.JOINED_MASK in names:
        source = None
    is_cross = source not in (None, "key") and (
        parameters[source].default is inspect.Parameter.empty
        or _is_declared_cross(name, module, path)
    )
    says_causal = getattr(module, "is_causal", False) and getattr(config, "is_causal", True)
    is_causal = says_causal or any(_makes_causal_mask(x, config) for x in path)
    own_index = getattr(module, "layer_idx", None)
    return Place(
        name,
        config,
        layer if own_index is None else own_index,
        is_causal=bool(is_causal and not is_cross),
        is_cross=bool(is_cross),
        parameters=names,
        key_source=source,
        takes_keywords=any(x.kind is x.VAR_KEYWORD for x in parameters.values()),
        has_indexer=private.has_indexer(module),
        masks_by_indices=private.MASK_FROM_INDICES in _global_names(module),
    )


def _before_attention(module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    place = getattr(module, _PLACE)
    if place.implementation not in settings.numbers:
        return None
    given = {**dict(zip(place.parameters, args, strict=False)), **kwargs}
    if place.key_source is not None:
        source = given.get(place.key_source)
        is_cross = source is not None and source is not given.get(place.parameters[0])
        if is_cross != place.is_cross:  # so that a compiled call seldom writes
            place.is_cross = is_cross
    if not place.takes_keywords:
        return None
    masks = [x for x in given.values() if isinstance(x, LazyMask)]
    has_cache = any(isinstance(x, Cache) for x in given.values())
    counts = given.get("attention_mask") if private.has_indexer(module) else None
    inputs = Inputs(masks[0] if len(masks) == 1 else None, has_cache, counts)
    return args, {**kwargs, "blocksparse_inputs": inputs}


def _alias(name: str, model: PreTrainedModel) -> str | None:
    prefix = model.base_model_prefix
    if name.startswith(f"{prefix}."):
        return name.removeprefix(f"{prefix}.")
    return f"{prefix}.{name}" if prefix and not hasattr(model, prefix) else None


def places_in(model: PreTrainedModel) -> dict[Module, Place]:
    """Changes nothing in the model."""
    paths: dict[str, list[Module]] = {}
    counts: collections.Counter[str] = collections.Counter()
    places = {}
    for name, module in model.named_modules():
        above = paths.get(name.rpartition(".")[0], [])
        paths[name] = [module] if isinstance(module, PreTrainedModel) else [*above, module]
        if uses_interface(module) and not isinstance(module, PreTrainedModel):
            stack = re.sub(r"\.\d+", "", name)
            places[module] = _place(name, module, above, counts[stack])
            places[module].alias = _alias(name, model)
            counts[stack] += 1
    # The models count too, since their causal attention may be their own.
    has_causal = any(x.is_causal for x in places.values()) or any(
        x.can_generate() or _makes_causal_mask(x, x.config)
        for x in model.modules()
        if isinstance(x, PreTrainedModel)
    )
    for place in places.values():
        place.in_causal_model = has_causal
    return places


def mark(model: PreTrainedModel) -> list[Place]:
    """Gives each attention module its place. An outer model's survey replaces an inner one's."""
    places = places_in(model)
    for module, place in places.items():
        if not hasattr(module, _PLACE):
            module.register_forward_pre_hook(_before_attention, with_kwargs=True)
        setattr(module, _PLACE, place)
    return [*places.values()]


def unmark(model: PreTrainedModel) -> None:
    for module in model.modules():
        if vars(module).pop(_PLACE, None) is not None:
            unhook(module, _before_attention)


def place_of(module: Module) -> Place:
    """A module that lies in no `PreTrainedModel` speaks for itself."""
    if hasattr(module, _PLACE):
        return getattr(module, _PLACE)
    config, layer = getattr(module, "config", None), getattr(module, "layer_idx", None)
    return Place(None, config, layer, getattr(module, "is_causal", False), _says_cross(module))


def marked(module: Module) -> Place | None:
    return getattr(module, _PLACE, None)


def note_role(place: Place, role: str) -> None:
    if not torch.compiler.is_compiling():
        place.last_role = role
