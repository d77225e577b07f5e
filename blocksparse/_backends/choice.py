"""Finds the framework that a tensor belongs to, and imports none that is not in use."""

import sys
from types import ModuleType
from typing import Any

from blocksparse._backends.interface import Backend, Tensor
from blocksparse._hooks import after_import

_PYTORCH = "blocksparse._backends.torch.eager"


def backend_of(*tensors: Tensor) -> Backend:
    """That of the first tensor that has one. NumPy's arrays and lists go to TensorFlow."""
    torch = sys.modules.get("torch")
    for x in tensors:
        if torch is not None and (type(x) is torch.Tensor or isinstance(x, torch.Tensor)):
            # An import statement takes a tenth of a short call, even if it has nothing to do.
            module = None if torch.compiler.is_dynamo_compiling() else sys.modules.get(_PYTORCH)
            backend_for: Any = getattr(module, "backend_for", None)
            if backend_for is None:
                from blocksparse._backends.torch.eager import backend_for

            return backend_for(x)
        jax = sys.modules.get("jax")
        if jax is not None and isinstance(x, jax.Array):
            from blocksparse._backends.jax.backend import JAX

            return JAX
        if hasattr(x, "__tf_tensor__"):
            break
    from blocksparse._backends.tensorflow.backend import TENSORFLOW

    return TENSORFLOW


def _register_ops(_: ModuleType) -> None:
    from blocksparse._backends.tensorflow import gradients, library  # noqa: F401

    library.ops()


def register_ops_with_tensorflow() -> None:
    """As soon as it is imported, so that a SavedModel loads. If that fails, the first op tries."""
    after_import("tensorflow", _register_ops, "The blocksparse ops are not loaded")
