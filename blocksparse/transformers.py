"""Sparse attention for Hugging Face Transformers models.

Import this module before `from_pretrained` loads a model that was saved with sparse attention.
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
    """Registers a kind of sparse attention under a name, for `model.set_attn_implementation`.

    The model's own attention mask always applies as well. Without `pattern`, `top_blocks` or
    `tolerance`, the results equal those of `eager` at every non-padding token.

    Args:
        name: the name of the implementation. Registering a name again changes every model that
            uses it.
        pattern: which keys each query of self-attention sees. It is a pattern, a pattern's text,
            or a function from a layer's index to either, or to None for a dense layer. Positions
            skip padding, and restart in each packed document. A pattern that only looks back,
            apart from sinks, is not applied to the bidirectional parts of a model with a decoder.
        block_size: 8, 16, 32 or 64, for `pattern` or `top_blocks`.
        top_blocks: instead of a pattern, the number of key blocks that each token chooses for
            itself, among those that the model's mask allows. At least 3 for causal attention.
        tolerance: in `eval()`, each query may skip keys that together hold at most this share of
            its softmax weight. In `train()` it is ignored.
        modules: one or more globs over `named_modules()`. Only the attention modules that match,
            or lie inside a match, become sparse, even if they are bidirectional.

    Returns:
        `name`.
    """
    if pattern is None and top_blocks is None:
        _registry.refuse_pattern_as_name(name)
    _registry.check_name(name)
    _registry.add(name, _settings.checked(pattern, block_size, top_blocks, modules, tolerance))
    return name


def summary(model: Module) -> dict[str, str]:
    """Reports what each attention module of a model computes.

    Call it after a forward pass, because a few modules can only be classified once they have run.

    Args:
        model: a Transformers model, or a module that contains one.

    Returns:
        A dict from each attention module's name to a description: its pattern or `top_blocks=n`,
        followed by `tolerance=t`; or `exact` and the reason. In `train()`, it says that the
        tolerance applies only in `eval()`.
    """
    return _scope.summary(model)
