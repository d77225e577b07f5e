"""Transformers has no hook for a model that takes an implementation, nor for storing one.

So some of its methods are wrapped. They do as before for a model with none of our names.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from blocksparse._transformers import configs, live, scope, settings, stored, switching

_Method = Callable[..., Any]
_REQUEST, _PICKLED = "attn_implementation", "_blocksparse_settings"


def _build(original: _Method, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get(_REQUEST, "") is None:
        given = [x for x in (*args, kwargs.get("config")) if isinstance(x, PreTrainedConfig)]
        if not given or configs.any_ours(configs.declared(given[0])):
            kwargs[_REQUEST] = {}  # which keeps the config's names, where None would erase them
    with scope.building(cls):
        return original(cls, *args, **kwargs)


def _post_init(original: _Method, model: Any, /) -> None:
    original(model)
    live.add(model)
    scope.adopt(model)


def _set(
    original: _Method, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    with switching.checked(model, attn_implementation):
        original(model, attn_implementation, *args, **kwargs)


class PickledSettings:
    """What a model's names mean. Pickles name this class and its field."""

    def __init__(self, named: list[Any]) -> None:
        names = [(x, x._attn_implementation) for x in named]
        self.entries = [(config, name, stored.fields_of(name)) for config, name in names]

    def __setstate__(self, state: dict[str, Any]) -> None:
        install()  # the pickle may be all that imports this module
        for config, name, fields in state["entries"]:
            configs.rename(config, stored.registered(name, fields))


def _get_state(original: _Method, model: Any, /) -> Any:
    state = original(model)
    if not scope.is_surveyed(model):
        return state
    named = [x for x in configs.held_in(model) if configs.name_of(x) in settings.numbers]
    return state | {_PICKLED: PickledSettings(named)}


def _set_state(original: _Method, model: Any, /, state: Any) -> None:
    original(model, state)
    vars(model).pop(_PICKLED, None)
    live.add(model)
    if not scope.is_surveyed(model) and configs.any_ours(configs.declared(state.get("config"))):
        scope.adopt(model)


def _name(original: _Method, config: Any, /, value: Any) -> None:
    before = configs.name_of(config)
    original(config, value)
    has_changed = (before in settings.numbers) != configs.any_ours([config])
    if has_changed and not torch.compiler.is_compiling():
        scope.refresh()


def _to_dict(original: _Method, config: Any, /) -> dict[str, Any]:
    return stored.with_entries(config, original(config))


def _config_post_init(original: _Method, config: Any, /, **kwargs: Any) -> None:
    original(config, **stored.restored(kwargs))


def _from_dict(original: _Method, cls: type, /, config_dict: dict[str, Any], **kwargs: Any) -> Any:
    if _REQUEST in kwargs:
        config_dict, kwargs[_REQUEST] = stored.overridden(config_dict, kwargs[_REQUEST])
    return original(cls, stored.restored(config_dict), **kwargs)


def _wrapped(original: _Method, around: _Method) -> _Method:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return method


def _wrap(owner: type, name: str, around: _Method) -> None:
    found = inspect.getattr_static(owner, name)
    if isinstance(found, classmethod):
        setattr(owner, name, classmethod(_wrapped(found.__func__, around)))
    elif isinstance(found, property) and found.fset is not None:
        setattr(owner, name, found.setter(_wrapped(found.fset, around)))
    else:
        setattr(owner, name, _wrapped(found, around))


@functools.cache  # once
def install() -> None:
    _wrap(PreTrainedModel, "from_pretrained", _build)
    _wrap(PreTrainedModel, "_from_config", _build)
    _wrap(PreTrainedModel, "post_init", _post_init)
    _wrap(PreTrainedModel, "set_attn_implementation", _set)
    _wrap(PreTrainedModel, "__getstate__", _get_state)
    _wrap(PreTrainedModel, "__setstate__", _set_state)
    _wrap(PreTrainedConfig, "_attn_implementation", _name)
    _wrap(PreTrainedConfig, "__post_init__", _config_post_init)
    _wrap(PreTrainedConfig, "to_dict", _to_dict)
    _wrap(PreTrainedConfig, "to_diff_dict", _to_dict)  # a config may have its own `to_dict`
    _wrap(PreTrainedConfig, "from_dict", _from_dict)
    live.add_existing()
