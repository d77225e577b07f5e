"""Transformers has no hook for a model that takes an implementation, nor for storing one.

So some of its methods are wrapped. They do as before for a model with none of our names.
"""

import functools
import weakref
from typing import Any

import torch
from transformers import PreTrainedConfig

from blocksparse._transformers import configs, live, private, scope, settings, stored, switching
from blocksparse._transformers.private import Method

_REQUEST, _PICKLED = "attn_implementation", "_blocksparse_settings"


# The configs, by their ids, that have their names from a file and not from the user.
_as_stored: weakref.WeakValueDictionary[int, PreTrainedConfig] = weakref.WeakValueDictionary()


def _config_among(*args: Any, config: Any = None, **_: Any) -> PreTrainedConfig | None:
    return next((x for x in (*args, config) if isinstance(x, PreTrainedConfig)), None)


def _build(original: Method, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get(_REQUEST, "") is None:
        config = _config_among(*args, **kwargs)
        if config is None or configs.any_ours(configs.declared(config)):
            kwargs[_REQUEST] = {}  # which keeps the config's names, where None would erase them
    with scope.building(cls):
        return original(cls, *args, **kwargs)


def _read(original: Method, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    config, read = _config_among(*args, **kwargs), _build(original, cls, *args, **kwargs)
    model = read[0] if isinstance(read, tuple) else read  # with `output_loading_info`
    is_as_stored = not kwargs.get(_REQUEST) and (config is None or id(config) in _as_stored)
    if is_as_stored and configs.sparse_name_of(model.config):
        stored.spare_a_lone_encoder(model)
    return read


def _post_init(original: Method, model: Any, /) -> None:
    original(model)
    live.add(model)
    scope.adopt(model)


def _set(
    original: Method, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    with switching.checked(model, attn_implementation):
        original(model, attn_implementation, *args, **kwargs)


class PickledSettings:
    """What a model's names mean. Pickles name this class and its field."""

    def __init__(self, named: list[Any]) -> None:
        names = [(x, private.name_of(x)) for x in named]
        self.entries = [(config, name, stored.fields_of(name)) for config, name in names]

    def __setstate__(self, state: dict[str, Any]) -> None:
        install()  # the pickle may be all that imports this module
        for config, name, fields in state["entries"]:
            private.rename(config, stored.registered(name, fields))


def _get_state(original: Method, model: Any, /) -> Any:
    state = original(model)
    if not scope.is_surveyed(model):
        return state
    named = [x for x in configs.held_in(model) if private.name_of(x) in settings.numbers]
    return state | {_PICKLED: PickledSettings(named)}


def _set_state(original: Method, model: Any, /, state: Any) -> None:
    original(model, state)
    vars(model).pop(_PICKLED, None)
    live.add(model)
    if not scope.is_surveyed(model) and configs.any_ours(configs.declared(state.get("config"))):
        scope.adopt(model)


def _name(original: Method, config: Any, /, value: Any) -> None:
    before = private.name_of(config)
    original(config, value)
    if private.name_of(config) != before and not torch.compiler.is_compiling():
        _as_stored.pop(id(config), None)
    has_changed = (before in settings.numbers) != configs.any_ours([config])
    if has_changed and not torch.compiler.is_compiling():
        scope.refresh()


def _to_dict(original: Method, config: Any, /) -> dict[str, Any]:
    return stored.with_entries(config, original(config))


def _config_post_init(original: Method, config: Any, /, **kwargs: Any) -> None:
    original(config, **stored.restored(kwargs))


def _from_dict(original: Method, cls: type, /, config_dict: dict[str, Any], **kwargs: Any) -> Any:
    is_as_stored = not kwargs.get(_REQUEST)
    if _REQUEST in kwargs:
        config_dict, kwargs[_REQUEST] = stored.overridden(config_dict, kwargs[_REQUEST])
    read = original(cls, stored.restored(config_dict), **kwargs)
    config = read[0] if isinstance(read, tuple) else read  # with `return_unused_kwargs`
    if is_as_stored:
        _as_stored[id(config)] = config
    return read


@functools.cache  # once
def install() -> None:
    private.wrap_model(
        read=_read, build=_build, init=_post_init, switch=_set, dump=_get_state, load=_set_state
    )
    private.wrap_config(init=_config_post_init, switch=_name, dump=_to_dict, load=_from_dict)
    live.add_existing()
