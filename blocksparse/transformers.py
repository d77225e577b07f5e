"""Sparse attention for the models of Hugging Face Transformers.

Importing this lets `from_pretrained` open a model that was saved sparse.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from blocksparse._transformers import registry as _registry
from blocksparse._transformers import scope as _scope
from blocksparse._transformers import settings as _settings
from blocksparse._transformers import wrappers as _wrappers

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.nn import Module

    from blocksparse.patterns import Pattern

__all__ = ["register", "summary"]

_wrappers.install()


def register(
    name: str,
    pattern: Pattern | str | Callable[[int], Pattern | str | None] | None = None,
    block_size: int = 64,
    top_blocks: int | None = None,
    *,
    tolerance: float = 0.0,
    modules: str | Sequence[str] | None = None,
) -> str:
    """Makes `name` an attention implementation, and returns it for `set_attn_implementation`.

    Self-attention then sees what both the model's own mask and `pattern` allow. With no `pattern`,
    `top_blocks` or `tolerance`, results are those of `eager` at every real token. In a model that
    has causal attention, a one-way pattern leaves two-way attention as it is.

    Args:
        name: registering it again changes every model that uses it.
        pattern: a pattern, its text, or a function from a layer's index to one or to None. Its
            positions count real tokens only, and anew in each packed document.
        block_size: 8, 16, 32 or 64, for `pattern` or `top_blocks`.
        top_blocks: in place of a pattern, how many key blocks each token keeps. It chooses them
            alone, among what the model's own mask shows it.
        tolerance: in `eval()`, each query may leave out visible keys that together hold at most
            this share of its weight. In `train()` it leaves out none.
        modules: a glob, or a list of them, over `named_modules()`. Only the attention modules that
            match, or lie in one that does, become sparse. That includes two-way ones.
    """
    _registry.check_name(name)
    _registry.add(name, _settings.checked(pattern, block_size, top_blocks, modules, tolerance))
    return name


def summary(model: Module) -> dict[str, str]:
    """Each attention module's pattern, `top_blocks=n` and `tolerance=t`, or `exact` and why."""
    return _scope.summary(model)
