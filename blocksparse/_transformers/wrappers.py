"""Transformers has no hook for a model that takes an implementation, nor for storing one.

So some of its methods are wrapped. They do as before for a model with none of our names.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from blocksparse._transformers import scope, stored

_Method = Callable[..., Any]


def _build(original: _Method, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    with scope.building(cls):
        return original(cls, *args, **kwargs)


def _post_init(original: _Method, model: Any, /) -> None:
    original(model)
    scope.adopt(model)


def _set(
    original: _Method, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    original(model, attn_implementation, *args, **kwargs)
    scope.adopt(model, attn_implementation)


def _to_dict(original: _Method, config: Any, /) -> dict[str, Any]:
    return original(config) | stored.entries(config)


def _from_dict(original: _Method, cls: type, /, config_dict: dict[str, Any], **kwargs: Any) -> Any:
    return original(cls, stored.restored(config_dict, "attn_implementation" in kwargs), **kwargs)


def _wrap(owner: type, name: str, around: _Method) -> None:
    found = vars(owner)[name]
    is_of_class = isinstance(found, classmethod)
    original = found.__func__ if is_of_class else found

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, classmethod(method) if is_of_class else method)


@functools.cache  # once
def install() -> None:
    _wrap(PreTrainedModel, "from_pretrained", _build)
    _wrap(PreTrainedModel, "_from_config", _build)
    _wrap(PreTrainedModel, "post_init", _post_init)
    _wrap(PreTrainedModel, "set_attn_implementation", _set)
    _wrap(PreTrainedConfig, "to_diff_dict", _to_dict)
    _wrap(PreTrainedConfig, "from_dict", _from_dict)
