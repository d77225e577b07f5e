"""A whole model of Hugging Face Transformers, against itself with `sdpa`."""

import statistics

import torch
import transformers

from examples import sparse_model as example
from tools.harness.report import Row, Tables

BLOCK_SIZE, SHARE, TOLERANCE, NEW_TOKENS = 16, 0.25, 0.05, 24
PASSAGES = 3  # of 2,048 tokens each, for the loss


def _implementations(length: int) -> dict[str, str]:
    count = example.blocks_for_share(SHARE, length, BLOCK_SIZE)
    return {"sdpa": "sdpa", **example.implementations([TOLERANCE], [count], BLOCK_SIZE)}


@torch.inference_mode()
def _losses(model: torch.nn.Module, text: torch.Tensor) -> list[Row]:
    names, rows = _implementations(2048), list[Row]()
    del names[example.EXACT]
    for label, name in names.items():
        model.set_attn_implementation(name)
        losses = [float(model(x, labels=x).loss) for x in text.split(2048, 1)[:PASSAGES]]
        rows.append(
            {"attention": label, **{f"passage {n}": f"{x:.3f}" for n, x in enumerate(losses, 1)}}
        )
    return rows


def _speeds(model: torch.nn.Module, tokens: torch.Tensor, rounds: int) -> list[Row]:
    names = _implementations(tokens.shape[1])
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
            "tokens": tokens.shape[1],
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
        "Loss of SmolLM2-135M, in nats": _losses(model, text),
        "Speed of SmolLM2-135M": [
            *_speeds(model, text[:, :256], rounds=5),
            *_speeds(model, text[:, :8192], rounds=3),
        ],
    }
