"""Shows what sparse attention costs and gains in a causal model of Hugging Face Transformers.

For a few tolerances, for `top_blocks` and for a window, it prints the share of the keys that are
kept, how far the predictions move from those of exact attention, and the speed of the whole model.
Needs `pip install ".[transformers]"`, and Matplotlib for a chart.
"""

import argparse
import re
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from tqdm import tqdm

from blocksparse.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SINKS = 4
PREDICTIONS = 1024  # the last ones of the text are compared
EXACT = "exact"


class Result(NamedTuple):
    kept: float  # the share of the keys that the model's own mask shows
    divergence: float  # in nats a prediction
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


def implementations(
    tolerances: Sequence[float], counts: Sequence[int], block_size: int
) -> dict[str, str]:
    """The names by their labels. A window and its sinks lie in `count` blocks a row too."""
    options: dict[str, dict[str, Any]] = {EXACT: {}}
    options |= {f"tolerance={x}": {"tolerance": x} for x in tolerances}
    options |= {f"top_blocks={x}": {"top_blocks": x} for x in counts}
    windows = (f"window({(x - 2) * block_size}, 0) | sinks({SINKS})" for x in counts)
    options |= {x: {"pattern": x} for x in windows}
    return {
        label: register(label.replace(" | ", " and "), block_size=block_size, **x)
        for label, x in options.items()
    }


@torch.inference_mode()
def predictions_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The logs of their probabilities."""
    logits = model(tokens, use_cache=False, logits_to_keep=PREDICTIONS).logits
    return logits[0, -PREDICTIONS:].float().log_softmax(1)


def divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    """Kullback and Leibler's, as a mean over the predictions."""
    return float(torch.nn.functional.kl_div(other, exact, reduction="batchmean", log_target=True))


def counted(model: Any, name: str, tokens: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The predictions, and how often a query keeps a key, among a fixed sample of the keys.

    Each layer attends a second time, to values that are 0 but for one sampled key in each column.
    An output is then that key's weight, which is 0 if the query has left it out.
    """
    attend, counts = transformers.AttentionInterface()[name], []
    generator = torch.Generator().manual_seed(0)

    def counting(module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        sample = torch.randint(v.shape[2], v[:, :, :1].shape, generator=generator)
        marks = torch.zeros_like(v).scatter_(2, sample.to(v.device), 1.0)
        counts.append(int(attend(module, q, k, marks, *args, **kwargs)[0].count_nonzero()))
        return attend(module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register(name, counting)
    try:
        return predictions_of(model, tokens), sum(counts)
    finally:
        transformers.AttentionInterface.register(name, attend)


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


def compared(
    model: Any, names: dict[str, str], tokens: torch.Tensor, new_tokens: int
) -> dict[str, Result]:
    """The model's stock attention comes first, and is the reference."""
    stock = model.get_correct_attn_implementation(None)
    model.set_attn_implementation(stock)
    exact = predictions_of(model, tokens)  # which also warms up
    results, counts = {stock: Result(1, 0, *speed_of(model, tokens, new_tokens))}, {}
    for label, name in tqdm(names.items(), leave=False):
        model.set_attn_implementation(name)
        predictions, counts[label] = counted(model, name, tokens)
        kept, speed = counts[label] / max(counts[EXACT], 1), speed_of(model, tokens, new_tokens)
        results[label] = Result(kept, divergence(exact, predictions), *speed)
    return results


def show(results: dict[str, Result]) -> None:
    stock, *_ = results.values()
    print(f"{'attention':<30}{'kept':>6}{'KL':>9}{'prompt, s':>11}{'speed-up':>10}{'tokens/s':>10}")
    for label, (kept, moved, seconds, rate) in results.items():
        speed = f"{seconds:>11.2f}{stock.prompt_seconds / seconds:>10.2f}{rate:>10.1f}"
        print(f"{label:<30}{kept:>6.0%}{abs(moved):>9.4f}{speed}")


def draw(results: dict[str, Result], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    (stock_name, stock), *_ = results.items()
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    ax = figure.subplots()
    for kind, lift in ("tolerance", 6), ("top_blocks", 6), ("window", -13):
        points = {
            label: (x.divergence, stock.prompt_seconds / x.prompt_seconds)
            for label, x in results.items()
            if label.startswith(kind)
        }
        ax.plot(*zip(*points.values(), strict=True), "o-", label=kind)
        for label, point in points.items():
            size = re.findall(r"[\d.e-]*\d", label)[0]
            ax.annotate(size, point, (0, lift), textcoords="offset points", ha="center", fontsize=8)
    exact = stock.prompt_seconds / results[EXACT].prompt_seconds
    ax.axhline(exact, color="gray", linestyle=":", label="blocksparse, exact")
    ax.axhline(1, color="black", linestyle="--", label=stock_name)
    ax.set(title=title, xscale="log", xlabel="KL divergence from exact attention, nats")
    ax.set(ylabel=f"whole model's speed on the prompt, × {stock_name}")
    ax.margins(y=0.1)
    figure.legend(frameon=False, loc="outside lower center", ncols=5)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("text_file", nargs="?", type=Path, help="default: Python's reference")
    parser.add_argument("--tokens", type=int, default=2048, help="of the text, at most")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--tolerances", type=float, nargs="+", default=[0.02, 0.05, 0.2])
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.25], help="for top_blocks and the window"
    )
    parser.add_argument("--block-size", type=int, default=16, choices=(8, 16, 32, 64))
    parser.add_argument("--chart", type=Path, help="a picture to write, of speed against KL")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.tokens < 2 or options.new_tokens < 1 or not all(0 < x <= 1 for x in options.shares):
        parser.error("there must be two tokens and a new one, and shares above 0 and up to 1")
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

    counts = [blocks_for_share(x, length, options.block_size) for x in options.shares]
    try:
        names = implementations(options.tolerances, counts, options.block_size)
        results = compared(model, names, tokens, options.new_tokens)
    except ValueError as error:
        parser.error(str(error))
    print(title := f"{options.model}, {length:,} tokens")
    show(results)
    if options.chart:
        draw(results, title, options.chart)


if __name__ == "__main__":
    main()
