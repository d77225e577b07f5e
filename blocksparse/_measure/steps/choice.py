"""Finds the installed framework whose dense attention is the fastest."""

from importlib.util import find_spec

from blocksparse._measure.steps.interface import Framework


def installed_framework(on_gpu: bool) -> Framework | None:
    if find_spec("torch"):
        import torch

        from blocksparse._measure.steps.torch import PyTorch

        if not on_gpu or torch.cuda.is_available():
            return PyTorch("cuda" if on_gpu else "cpu")
    if find_spec("jax") and not on_gpu:
        from blocksparse._measure.steps.jax import Jax

        return Jax()
    if find_spec("tensorflow"):
        from blocksparse._measure.steps.tensorflow import TensorFlow

        return TensorFlow("GPU" if on_gpu else "CPU")
    return None
