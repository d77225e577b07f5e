"""Small models with random weights. `eager` in float64 is their dense reference."""

import copy
import itertools

import numpy as np
import torch
import transformers

from blocksparse.transformers import register
from tools.cases import oracle

STREAMING = "window(12, 0) | sinks(2)"
SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.25,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
DECODERS = {
    "llama": _GROUPED,
    "gpt2": {},
    "mistral": {**_GROUPED, "sliding_window": 9},
    "gemma2": {**_GROUPED, "sliding_window": 9, "attn_logit_softcapping": 1.5},
    "gpt_oss": {**_GROUPED, **_EXPERTS, "sliding_window": 9},
    "llama4_text": {
        **_GROUPED,
        **_EXPERTS,
        "attention_chunk_size": 10,
        "intermediate_size_mlp": 24,
        "no_rope_layers": [1, 0],
    },
}
LENGTH, PAD = 45, 11
TOKENS = torch.tensor(np.random.default_rng(1).integers(2, 40, (2, LENGTH)))
REAL = (torch.arange(LENGTH) >= torch.tensor([[0], [PAD]])).long()
_numbers = itertools.count()


def model(kind="llama", auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | options)
    return auto.from_config(config, attn_implementation="eager").eval()


def ours(stock, *arguments, **options):
    switched = copy.deepcopy(stock)
    switched.set_attn_implementation(register(f"test{next(_numbers)}", *arguments, **options))
    return switched


def exact(stock):
    model = copy.deepcopy(stock).double()
    for module in model.modules():
        if type(module).__name__ == "Inkling2TopKRouter":  # it casts its input to float32
            module.float()
    return model


def additive(visible):
    """Of `[q_len, k_len]`, for a model in float64."""
    return torch.where(torch.as_tensor(visible), 0.0, -1e30).double()[None, None]


def streaming(length):
    i, j = np.ogrid[:length, :length]
    return (j <= i) & ((i - j <= 12) | (j < 2))


def generated(model, tokens, real, **options):
    """The logits of five steps."""
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    steps = model.generate(tokens, attention_mask=real, max_new_tokens=5, **options)
    return torch.stack(steps.logits, 1)


def with_gradients(model, output):
    parameters = [*model.parameters()]
    gradients = torch.autograd.grad(output.square().mean(), parameters, materialize_grads=True)
    return output, torch.cat([x.flatten() for x in gradients])


def assert_close(got, want):
    """Two layers in float32 lie between the inputs and these."""
    if isinstance(got, torch.Tensor):
        got, want = [got], [want]
    for a, b in zip(got, want, strict=True):
        oracle.assert_close(a.detach().float().numpy(), b.detach().numpy(), 1e-4)
