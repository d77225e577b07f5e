"""Any model type of Transformers, tiny, and a dense reference that goes by masks alone."""

import copy
import inspect
import sys

import torch
import transformers
from transformers import masking_utils

from tests.transformers import tiny

_SIZES = {
    40: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim embed_dim embedding_size pooler_hidden_size image_size",
    24: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "encoder_ffn_dim decoder_ffn_dim hidden_dim intermediate_size_mlp shared_intermediate_size",
    8: "head_dim d_kv global_head_dim hidden_size_per_layer_input kv_lora_rank q_lora_rank "
    "qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads patch_size "
    "encoder_attention_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_experts_per_tok",
    1: "n_group topk_group bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id",
    0.2: "initializer_range init_std",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SOURCE = 37  # an encoder's tokens: not as many as its decoder's, so the shape tells the two apart


def _sizes_for(config):
    sizes = {name: SIZES[name] for name in vars(config) if name in SIZES}
    if getattr(config, "sliding_window", None):
        sizes["sliding_window"] = 20
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            sizes[name] = {"model_type": part.model_type, **_sizes_for(part)}
    return sizes


def config_of(kind, **changes):
    sizes = _sizes_for(transformers.AutoConfig.for_model(kind))
    return transformers.AutoConfig.for_model(kind, **sizes | changes)


def build(config, attention):
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    model = transformers.AutoModel.from_config(copy.deepcopy(config), dtype="float32", **options)
    return model.eval().requires_grad_(False)


def output(model):
    """Of inputs that its `forward` takes."""
    names, inputs = inspect.signature(model.forward).parameters, {}
    if "input_ids" in names:
        inputs["input_ids"] = tiny.TOKENS
    else:
        pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        inputs["pixel_values"] = pixels.to(model.dtype)
    if "decoder_input_ids" in names:
        inputs = {"input_ids": tiny.TOKENS[:, :SOURCE], "decoder_input_ids": tiny.TOKENS}
    torch.manual_seed(0)
    return model(**inputs)[0]


class Reference:
    """The model's own `eager` attention, with more hidden in its dense mask."""

    def __init__(self, rule, is_one_way):
        self.rule, self.is_one_way, self.has_causal = rule, is_one_way, False

    def __call__(self, module, query, key, value, attention_mask=None, *args, **options):
        q_len, k_len = query.shape[2], key.shape[2]
        i, j = torch.arange(q_len)[:, None], torch.arange(k_len)
        mask = query.new_zeros(1, 1, q_len, k_len) if attention_mask is None else attention_mask
        is_causal = k_len >= q_len > 1 and bool((mask[..., 0, 1:q_len] < -1e4).all())
        self.has_causal |= is_causal
        if is_causal or (q_len == k_len and not (self.is_one_way and self.has_causal)):
            # Keys past the queries' own are an encoder's, in a decoder that joins the two.
            mask = torch.where(self.rule(i, j) | (j >= q_len), mask, -1e30)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, mask, *args, **options)

    def output(self, config):
        transformers.AttentionInterface.register("reference", self)
        eager_mask = masking_utils.AttentionMaskInterface()["eager"]
        transformers.AttentionMaskInterface.register("reference", eager_mask)
        model = build(config, "reference").double()
        output(model)  # which shows whether anything is causal
        return output(model)
