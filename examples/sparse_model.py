"""Runs a causal model of Hugging Face Transformers with dense and with sparse attention.

Prints the loss on a text, the time of that text as a prompt, and the speed of generating after it.
Needs `pip install ".[transformers]"`.
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from tqdm import tqdm

from blocksparse.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SINKS = 4


class Result(NamedTuple):
    loss: float  # in nats a token
    prompt_seconds: float
    tokens_a_second: float


def python_prose() -> str:
    """The paragraphs of Python's language reference, each once, with no code or tables."""
    paragraphs = (x for topic in topics.values() for x in topic.split("\n\n"))
    prose = (" ".join(x.split()) for x in paragraphs if re.fullmatch(r"[A-Z][^|]{200,}\.", x))
    return "\n\n".join(dict.fromkeys(prose))


def blocks_for_share(share: float, length: int, block_size: int) -> int:
    """The most blocks a row that leave at most that share of the causal ones, or else 3."""
    rows = -(-length // block_size)

    def live(count: int) -> float:
        return count * rows - count * (count - 1) / 2

    return max((n for n in range(3, rows + 1) if live(n) <= share * live(rows)), default=3)


def implementations(count: int, block_size: int) -> dict[str, str]:
    """By their labels. The window and its sinks lie in `count` blocks a row too."""
    pattern = f"window({(count - 2) * block_size}, 0) | sinks({SINKS})"
    return {
        "sdpa": "sdpa",
        pattern: register("window_and_sinks", pattern, block_size),
        f"top_blocks={count}": register("top_blocks", block_size=block_size, top_blocks=count),
    }


@torch.inference_mode()
def loss_of(model: Any, tokens: torch.Tensor) -> float:
    return float(model(tokens, labels=tokens, use_cache=False).loss)


class _Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def speed_of(model: Any, tokens: torch.Tensor, new_tokens: int) -> tuple[float, float]:
    """The seconds to the first new token, and the rate of the `new_tokens` after it."""
    clock, count = _Clock(), new_tokens + 1
    options = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=clock, **options)
    start, first, *_, last = clock.times
    return first - start, new_tokens / (last - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("text_file", nargs="?", type=Path, help="default: Python's reference")
    parser.add_argument("--tokens", type=int, default=2048, help="of the text, at most")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--block-size", type=int, default=16, choices=(8, 16, 32, 64))
    parser.add_argument("--share", type=float, default=0.25, help="of the causal blocks, to keep")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.tokens < 2 or options.new_tokens < 1 or not 0 < options.share <= 1:
        parser.error("there must be two tokens and a new one, and a share above 0 and up to 1")
    try:
        text = options.text_file.read_text("utf-8-sig") if options.text_file else python_prose()
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    length = options.tokens
    if context := getattr(model.config, "max_position_embeddings", None):
        length = max(min(length, context - options.new_tokens), 0)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :length]
    if (length := tokens.shape[1]) < 2:
        parser.error(f"the text must have two tokens that fit the model's context, got {length}")
    model, tokens = model.to(options.device), tokens.to(options.device)

    count = blocks_for_share(options.share, length, options.block_size)
    results = {}
    for label, name in tqdm(implementations(count, options.block_size).items(), leave=False):
        try:
            model.set_attn_implementation(name)
        except ValueError as error:
            parser.error(str(error))
        loss = loss_of(model, tokens)  # which also warms up
        results[label] = Result(loss, *speed_of(model, tokens, options.new_tokens))

    print(f"{options.model}, {length:,} tokens, blocks of {options.block_size}")
    print(f"{'attention':<30}{'loss':>8}{'prompt, s':>12}{'tokens/s':>12}")
    for label, (loss, seconds, rate) in results.items():
        print(f"{label:<30}{loss:>8.3f}{seconds:>12.2f}{rate:>12.1f}")


if __name__ == "__main__":
    main()
