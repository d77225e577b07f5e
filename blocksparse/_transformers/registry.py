"""Makes a setting known to Transformers."""

import re
from typing import Any

import transformers

from blocksparse._transformers import scope, settings
from blocksparse._transformers.calls import attention
from blocksparse._transformers.masks import lazy
from blocksparse._transformers.settings import Setting
from blocksparse.patterns._library import BY_NAME

# Transformers and its models take these for their own implementations, or for a hub's kernel.
_RESERVED = re.compile(r"^eager$|^$|sdpa|flash|flex_attention|[|/]")
# A pattern's name with arguments or an operator. A bare one, such as "causal", is a fair name.
_PATTERN = re.compile(rf"[~(\s]*({'|'.join(BY_NAME)})(\(|\s*[&|])", re.IGNORECASE)


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if _RESERVED.search(name):
        raise ValueError(
            "name must not be empty or 'eager', nor hold 'sdpa', 'flash', 'flex_attention', '|' "
            f"or '/', which mean something to Transformers, got {name!r}"
        )


def refuse_pattern_as_name(name: Any) -> None:
    """For a name that comes without a pattern, where the model would stay dense."""
    if isinstance(name, str) and _PATTERN.match(name):
        raise ValueError(
            f"the name {name!r} looks like a pattern. The name comes first and the pattern "
            f"second, as in register('sparse', {name!r})."
        )


def add(name: str, setting: Setting) -> None:
    attend = attention.attention_function(settings.enrol(name, setting))
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, lazy.describe)
    scope.refresh()  # an unpickled model may have the name already
