"""All that we use of TensorFlow's private interfaces."""

from collections.abc import Container
from typing import Any


def unwanted_gradients(op: Any) -> Container[int]:
    """The inputs, by number, whose gradients a tape can do without. A graph does not tell."""
    return getattr(op, "skip_input_indices", None) or ()
