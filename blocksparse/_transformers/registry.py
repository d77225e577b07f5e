"""Makes a setting known to Transformers."""

import re
from typing import Any

import transformers

from blocksparse._transformers import scope, settings
from blocksparse._transformers.calls import attention
from blocksparse._transformers.masks import lazy
from blocksparse._transformers.settings import Setting

# Transformers and its models take these for their own implementations, or for a hub's kernel.
_RESERVED = re.compile(r"^eager$|^$|sdpa|flash|flex_attention|[|/]")


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if _RESERVED.search(name):
        raise ValueError(
            "name must not be empty or 'eager', nor hold 'sdpa', 'flash', 'flex_attention', '|' "
            f"or '/', which mean something to Transformers, got {name!r}"
        )


def add(name: str, setting: Setting) -> None:
    attend = attention.attention_function(settings.enrol(name, setting))
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, lazy.describe)
    scope.refresh()  # an unpickled model may have the name already
