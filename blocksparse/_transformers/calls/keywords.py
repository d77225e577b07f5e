"""The keywords that reach an attention function, and that ours has no parameter for.

Models hand on whatever their `forward` was given, and new ones bring new keywords. Any might
change what a query sees, so only those that are known not to are let through.
"""

from collections.abc import Mapping
from typing import Any

from transformers import Cache

_HARMLESS_PREFIXES = ("output_", "return_", "use_")
_HARMLESS = {
    # For other parts of the model.
    *("position_ids", "cache_position", "position_embeddings", "interpolate_pos_encoding"),
    *("token_type_ids", "mm_token_type_ids", "seq_idx", "is_first_iteration"),
    *("encoder_hidden_states", "encoder_attention_mask", "grid_thw", "image_sizes"),
    *("input_ids", "inputs_embeds", "decoder_inputs_embeds"),
    # For the loss.
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep"),
    # For other kernels.
    *("max_length_q", "max_length_k", "deterministic", "kernel_options"),
}


def refuse_unknown(keywords: Mapping[str, Any], config: Any) -> None:
    wanted = keywords.get("output_attentions")
    if getattr(config, "output_attentions", False) if wanted is None else wanted:
        raise ValueError(
            "output_attentions needs the weights, which blocksparse never stores; "
            "use attn_implementation='eager' for that call"
        )
    for name, value in keywords.items():
        if value is None or name in _HARMLESS or name.startswith(_HARMLESS_PREFIXES):
            continue
        if isinstance(value, Cache):  # the model has read it already, unlike a paged one
            continue
        raise ValueError(
            f"blocksparse cannot honour the attention keyword '{name}', and it may change the "
            "result. Leave it out, or use another attn_implementation for this model."
        )
