"""The function that a Llama's attention module calls, with the mask that the model makes for it.

One mask serves all layers, so making it is not timed. The part `models` times a whole model.
"""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from bench.cpu.routes.features import BLOCK_SIZE, DECODING, TRAINING, Options, Problem
from bench.cpu.routes.route import Call
from blocksparse.transformers import register

_KEYWORDS = {
    "softcap": ["softcap"],
    "dropout": ["dropout"],
    "sink_logits": ["s_aux"],
    "bias": ["position_bias"],
    "cu_seqlens": ["cu_seq_lens_q", "cu_seq_lens_k"],
}
_LACKING = {"alibi_slopes", "relative_bias", "page_table"}


def _mask(config: Any, problem: Problem, options: Options) -> Any:
    (batch, length, _), cache = problem.shape, None
    given = options.get("mask", options.get("key_mask"))
    positions = np.arange(length)[None]
    if (ids := options.get("segment_ids")) is not None:
        positions = positions - np.array([own.searchsorted(own) for own in ids])
    if problem.step == DECODING:
        cache, positions = transformers.DynamicCache(), positions[:, -1:]
        cache.update(*torch.zeros(2, batch, 1, length - 1, 1), 0)
    embedded = torch.zeros(batch, positions.shape[1], 1, dtype=getattr(torch, problem.dtype))
    given = None if given is None else torch.from_numpy(given)
    return create_causal_mask(config, embedded, given, cache, torch.from_numpy(positions))


def _call(implementation: str, problem: Problem, options: Options) -> Call:
    heads = problem.shape.heads
    config = transformers.LlamaConfig(
        vocab_size=4,
        hidden_size=2 * heads,
        intermediate_size=2,
        num_hidden_layers=1,
        num_attention_heads=heads,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    module = model.train(problem.step == TRAINING).layers[0].self_attn
    function = transformers.AttentionInterface()[implementation]
    mask = _mask(model.config, problem, options)

    def attend(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
        inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return function(module, *inputs, mask, **keywords)[0]

    keywords = {new: x for name, x in options.items() for new in _KEYWORDS.get(name, ())}
    return Call(attend, keywords)


def ours(problem: Problem) -> Call | None:
    if _LACKING & problem.options.keys():
        return None
    tolerance = problem.options.get("tolerance", 0.0)
    name = register("timed", problem.pattern, BLOCK_SIZE, problem.top_blocks, tolerance=tolerance)
    return _call(name, problem, problem.options)


def dense(problem: Problem) -> list[Call]:
    return [_call("sdpa", problem, {})]
