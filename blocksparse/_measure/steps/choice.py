"""Finds the installed framework whose dense attention is the fastest."""

from collections.abc import Collection
from importlib.util import find_spec

from blocksparse._measure.steps.interface import Framework

NAMES = ("torch", "jax", "tensorflow")


def installed_framework(on_gpu: bool, among: Collection[str] = NAMES) -> Framework | None:
    if "torch" in among and find_spec("torch"):
        import torch

        from blocksparse._measure.steps.torch import PyTorch

        if not on_gpu or torch.cuda.is_available():
            return PyTorch("cuda" if on_gpu else "cpu")
    if "jax" in among and find_spec("jax") and not on_gpu:
        from blocksparse._measure.steps.jax import Jax

        return Jax()
    if "tensorflow" in among and find_spec("tensorflow"):
        from blocksparse._measure.steps.tensorflow import TensorFlow

        return TensorFlow("GPU" if on_gpu else "CPU")
    return None
