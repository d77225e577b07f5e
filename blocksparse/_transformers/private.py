"""What we use of Transformers that it does not promise to keep. Each name here has a test."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

Method = Callable[..., Any]

# Conventions of the models' source. These globals show what a module's methods do.
INTERFACE = frozenset(["ALL_ATTENTION_FUNCTIONS", "get_interface"])
CAUSAL_MASKS = frozenset(
    ["create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"]
)
# A module that calls this passes `indices`, and a mask that says only the same.
MASK_FROM_INDICES = "build_attention_mask_from_topk"
# The parameter of `forward` from which an attention module makes its keys.
KEY_SOURCES = (
    *("key_value_states", "encoder_hidden_states", "cross_attention_states"),
    *("context", "keys", "key"),
)
# A module with this parameter attends to itself and to another sequence at once.
JOINED_MASK = "merged_attention_mask"


def name_of(config: Any) -> str | None:
    """Of its attention implementation."""
    name = getattr(config, "_attn_implementation", None)
    return name if isinstance(name, str) else None


def rename(config: Any, name: str | None) -> None:
    """Leaves its sub-configs as they are."""
    config._attn_implementation_internal = name


def declared_cross_attention(model: PreTrainedModel) -> Any:
    """For `output_attentions`, most models list their cross-attention or the modules around it."""
    return (model._can_record_outputs or {}).get("cross_attentions")


def has_indexer(module: Any) -> bool:
    return getattr(module, "indexer", None) is not None


def indexer_block_size(module: Any) -> int | None:
    return getattr(getattr(module, "indexer", None), "block_size", None)


def selection_mask(indices: Tensor, k_len: int) -> Tensor:
    return masking_utils.build_selection_mask(indices, k_len)


def read_counts(counts: Tensor, q_len: int, k_len: int) -> tuple[Tensor, Tensor]:
    """The first query's row in the cache, and which keys are real, from `create_compression_mask`.

    That counts the real tokens so far, after a negative entry for each unused row of a cache.
    """
    length, unused = counts.shape[1] - 1, -counts[0, 0]
    columns = torch.arange(k_len, device=counts.device) + unused
    real = (counts.diff() > 0)[:, columns.clamp(max=length - 1)] & (columns < length)
    return length - unused - q_len, real


def _wrap(owner: type, name: str, around: Method) -> None:
    """`around` gets the original function first, and then its arguments."""

    def wrapped(original: Method) -> Method:
        return functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))

    found = inspect.getattr_static(owner, name)
    if isinstance(found, classmethod):
        setattr(owner, name, classmethod(wrapped(found.__func__)))
    elif isinstance(found, property) and found.fset is not None:
        setattr(owner, name, found.setter(wrapped(found.fset)))
    else:
        setattr(owner, name, wrapped(found))


def wrap_model(
    *, read: Method, build: Method, init: Method, switch: Method, dump: Method, load: Method
) -> None:
    _wrap(PreTrainedModel, "from_pretrained", read)
    _wrap(PreTrainedModel, "_from_config", build)
    _wrap(PreTrainedModel, "post_init", init)
    _wrap(PreTrainedModel, "set_attn_implementation", switch)
    _wrap(PreTrainedModel, "__getstate__", dump)
    _wrap(PreTrainedModel, "__setstate__", load)


def wrap_config(*, init: Method, switch: Method, dump: Method, load: Method) -> None:
    _wrap(PreTrainedConfig, "__post_init__", init)
    _wrap(PreTrainedConfig, "_attn_implementation", switch)
    _wrap(PreTrainedConfig, "to_dict", dump)
    _wrap(PreTrainedConfig, "to_diff_dict", dump)  # a config may have its own `to_dict`
    _wrap(PreTrainedConfig, "from_dict", load)
