"""`tolerance` on the queries, keys and values of pretrained models, and where it cannot help.

Whisper listens to the recordings of Debian's package pocketsphinx-testdata.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from scipy.io import wavfile

import blocksparse as bs
from bench.harness.agreement import check_agreement
from bench.peers import engines
from blocksparse import _kernels
from blocksparse._measure.timing import median_seconds
from examples import sparse_model as example
from tools.harness.report import Row, Tables

TOLERANCE, PREDICTIONS = 0.05, 1024
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")

Layer = Sequence[torch.Tensor]  # q, k and v, in our axis order


class Model(NamedTuple):
    name: str
    is_causal: bool
    # The logits of its last predictions, under an attention implementation.
    predict: Callable[[str], torch.Tensor]


def decoder(name: str, tokens: int) -> Model:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer(example.python_prose(), return_tensors="pt", verbose=False).input_ids

    def predict(implementation: str) -> torch.Tensor:
        model.set_attn_implementation(implementation)
        return model(text[:, :tokens], logits_to_keep=PREDICTIONS, use_cache=False).logits

    return Model(f"{name.split('/')[1]}, {tokens:,} tokens", True, predict)


def whisper(name: str = "openai/whisper-tiny") -> Model:
    """Only the encoder changes. The predictions are those of the exact model's transcript."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    sound = np.concatenate([wavfile.read(x)[1] for x in sorted(SPEECH.glob("*.wav"))]) / 2**15
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features
    transcript = model.generate(features, language="en", return_dict_in_generate=True).sequences

    def predict(implementation: str) -> torch.Tensor:
        model.set_attn_implementation(implementation)
        encoded = model.get_encoder()(features)
        model.set_attn_implementation("sdpa")
        return model(encoder_outputs=encoded, decoder_input_ids=transcript).logits

    return Model(f"{name.split('/')[1]}'s encoder, 1,500 frames", False, predict)


def predict_with(model: Model, tolerance: float, layers: list[Layer]) -> torch.Tensor:
    """Log probabilities. Adds each layer's inputs to `layers`, for the default scale."""

    def attend(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **others: Any) -> Any:
        q = q * (scaling * q.shape[3] ** 0.5)
        layers.append([x.transpose(1, 2).contiguous() for x in (q, k, v)])
        return bs.attention(*layers[-1], causal=model.is_causal, tolerance=tolerance), None

    transformers.AttentionInterface.register("recording", attend)
    return model.predict("recording").log_softmax(-1)


def speedup(layers: Sequence[Layer], is_causal: bool, rounds: int = 1) -> Row:
    """Each layer in turn, exact and under the tolerance."""
    exact = sparse = left_out = visible = 0.0
    for q, k, v in layers:
        queries, keys = q.shape[1], k.shape[1]
        exactly = partial(bs.attention, q, k, v, causal=is_causal, q_offset=keys - queries)
        runs = {"exact": exactly, "sparse": partial(exactly, tolerance=TOLERANCE)}
        before = _kernels.keys_left_out()
        runs["sparse"]()
        left_out += _kernels.keys_left_out() - before
        visible += q.shape[2] * queries * (keys - is_causal * (queries - 1) / 2)
        seconds = median_seconds(runs, rounds, warm_up=rounds > 1)
        exact, sparse = exact + seconds["exact"], sparse + seconds["sparse"]
    return {
        "type": str(layers[0][0].dtype).removeprefix("torch."),
        "keys kept, %": 100 * (1 - left_out / visible),
        "exact, ms": 1e3 * exact,
        "tolerance, ms": 1e3 * sparse,
        "× exact": exact / sparse,
    }


def peers(layer: Layer, is_causal: bool) -> dict[str, float]:
    """Their time over our exact op's. Neither depends on the data, so one layer serves."""
    q, k, v = layer
    arrays = [x.float().numpy().astype(str(x.dtype).removeprefix("torch.")) for x in layer]
    runs = {"ours": lambda: [bs.attention(q, k, v, causal=is_causal)]}
    runs |= engines.prompt(arrays, is_causal)
    check_agreement(runs, 1e-4 if q.dtype == torch.float32 else 3e-2)
    seconds = median_seconds(runs, rounds=3)
    return {name: seconds[name] / seconds["ours"] for name in runs if name != "ours"}


def cast(layers: Sequence[Layer], dtype: torch.dtype) -> list[Layer]:
    return [[x.to(dtype) for x in layer] for layer in layers]


def last_step(layer: Layer) -> Layer:
    """With the cache heads first, as Transformers keeps it."""
    q, *cache = layer
    return [q[:, -1:], *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in cache)]


def _with_peers(row: Row, ratios: Mapping[str, float]) -> Row:
    return {**row, **{f"× {name}": x * float(row["× exact"]) for name, x in ratios.items()}}


@torch.inference_mode()
def measure() -> Tables:
    prompts, divergences, others = list[Row](), list[Row](), list[Row]()
    for model in (decoder(example.MODEL, 8192), decoder("EleutherAI/pythia-160m", 2048), whisper()):
        layers = list[Layer]()
        exact, sparse = predict_with(model, 0.0, layers), predict_with(model, TOLERANCE, [])
        divergence = float((exact.exp() * (exact - sparse)).sum(-1).mean())
        divergences.append({"model": model.name, "KL, nats": f"{divergence:.4f}"})
        rounds = 1 if layers[0][0].shape[1] > 4096 else 5
        for dtype in (torch.float32, torch.bfloat16):
            own = cast(layers, dtype)
            row = _with_peers(speedup(own, model.is_causal, rounds), peers(own[0], model.is_causal))
            prompts.append({"model": model.name, **row})
            if not model.is_causal:
                continue
            noise = [torch.randn_like(x) for x in own[0]]
            kinds: dict[str, list[Layer]] = {
                "random prompt": [noise],
                "decoding step": [*map(last_step, own)],
                "random decoding step": [last_step(noise)],
            }
            for name, inputs in kinds.items():
                others.append({"model": model.name, "input": name, **speedup(inputs, True, 5)})
    return {
        f"All layers' attention at tolerance={TOLERANCE}": prompts,
        "Divergence of the predictions from exact attention's": divergences,
        "Decoding, and random inputs of the same shapes": others,
    }
