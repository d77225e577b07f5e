"""A whole model of Hugging Face Transformers, against itself with `sdpa`."""

import statistics
from pathlib import Path

import torch
import transformers

from examples import sparse_model as example
from tools.harness.report import Row, Tables

CHART = Path("build/tolerance.png")
BLOCK_SIZE, NEW_TOKENS = 16, 24


def _names(length: int, tolerances: list[float], shares: list[float]) -> dict[str, str]:
    counts = [example.blocks_for_share(share, length, BLOCK_SIZE) for share in shares]
    return example.implementations(tolerances, counts, BLOCK_SIZE)


def _long(model: torch.nn.Module, tokens: torch.Tensor) -> list[Row]:
    names = _names(tokens.shape[1], [0.02, 0.05, 0.2], [0.25, 0.1])
    results = example.compared(model, names, tokens, NEW_TOKENS)
    example.draw(results, f"{example.MODEL}, {tokens.shape[1]:,} tokens", CHART)
    return [
        {
            "attention": label,
            "keys kept, %": 100 * x.kept,
            "KL, nats": f"{abs(x.divergence):.4f}",
            "prompt, s": x.prompt_seconds,
            "prompt, × sdpa": results["sdpa"].prompt_seconds / x.prompt_seconds,
            "tokens a second": x.tokens_a_second,
        }
        for label, x in results.items()
    ]


def _short(model: torch.nn.Module, tokens: torch.Tensor, rounds: int = 7) -> list[Row]:
    names = {"sdpa": "sdpa", **_names(tokens.shape[1], [0.05], [0.25])}
    samples: dict[str, list[tuple[float, float]]] = {label: [] for label in names}
    for _ in range(rounds):
        for label, name in names.items():
            model.set_attn_implementation(name)
            samples[label].append(example.speed_of(model, tokens, NEW_TOKENS))
    medians = {
        label: [*map(statistics.median, zip(*x, strict=True))] for label, x in samples.items()
    }
    return [
        {
            "attention": label,
            "prompt, s": seconds,
            "prompt, × sdpa": medians["sdpa"][0] / seconds,
            "tokens a second": rate,
            "generation, × sdpa": rate / medians["sdpa"][1],
        }
        for label, (seconds, rate) in medians.items()
    ]


def measure() -> Tables:
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype="float32")
    text = tokenizer(example.python_prose(), return_tensors="pt", verbose=False).input_ids
    return {
        "SmolLM2-135M on 8,192 tokens": _long(model, text[:, :8192]),
        "SmolLM2-135M on 256 tokens": _short(model, text[:, :256]),
    }
