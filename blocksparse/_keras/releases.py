"""Tells the weights of the first two releases from later ones, which carry a mark.

A layer that has such weights keeps the rules that they were trained under.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MARK = "rules"


def mark(store: Any) -> None:
    store[_MARK] = np.array(2, "int32")


def is_in_the_file(store: Any) -> bool:
    """With `skip_mismatch`, Keras hands a layer that the file lacks an empty dict's contents."""
    return not isinstance(getattr(store, "_h5_entry_group", None), dict)


def is_early(store: Any) -> bool:
    return _MARK not in list(store.keys())


def without_mark(store: Any) -> Mapping[str, Any]:
    return {name: store[name] for name in list(store.keys()) if name != _MARK}
