"""Trains a small decoder to recall facts from far back, with chosen blocks and with a window.

A sample has facts, each a name and then a value, strewn among filler in its first half. At its end
the names come again in another order, and the model must give their values. Both runs have the same
model, loss, samples and steps, and at most 32 keys for each query.

The choice of blocks has no gradient, so training must make their means telling. It starts on short
samples, where all blocks are chosen, and a penalty shrinks the keys that no query looks for.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from tqdm import trange

import blocksparse as bs
from blocksparse import patterns

NAMES, VALUES, FILLERS = 128, 64, 32  # kinds of token, numbered in this order
LENGTH, MOST_FACTS = 1024, 64
BLOCK, COUNT = 8, 4
WIDTH, HEADS, HEAD_SIZE = 128, 1, 64
STEPS, TOKENS_PER_STEP, PEAK_LEARNING_RATE = 800, 4096, 5e-3
PENALTY = 0.05  # on the mean squares of queries and keys

WINDOW = patterns.window(BLOCK * COUNT - 1, 0).layout(LENGTH, block_size=BLOCK)
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def in_window(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return bs.attention(q, k, v, WINDOW)


def in_top_blocks(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return bs.attention(q, k, v, bs.top_blocks(q, k, BLOCK, COUNT, causal=True))


class Decoder(nn.Module):
    """One layer is enough for a lookup, since each position also embeds the token before it."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.embed, self.embed_previous = (
            nn.Embedding(NAMES + VALUES + FILLERS, WIDTH) for _ in range(2)
        )
        for table in self.embed, self.embed_previous:
            nn.init.normal_(table.weight, std=0.1)
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * HEADS * HEAD_SIZE))
        self.output = nn.Linear(HEADS * HEAD_SIZE, WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VALUES))

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[batch, length] to the logits of the values [batch, length, VALUES], and the penalty."""
        previous = nn.functional.pad(self.embed_previous(tokens[:, :-1]), (0, 0, 1, 0))
        x = self.embed(tokens) + previous
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)
        logits = self.head(x + self.output(self.attend(q, k, v).flatten(2)))
        return logits, PENALTY * (q.square().mean() + k.square().mean())


def samples(rng: np.random.Generator, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens [batch, length], and the answers to the last of them. Each has its own facts."""
    quarter = length // 4
    facts, rows = min(quarter, MOST_FACTS), np.arange(batch)[:, None]
    names, slots = (rng.random((batch, n)).argsort()[:, :facts] for n in (NAMES, quarter))
    values = rng.integers(VALUES, size=(batch, facts))
    asked = rng.random((batch, facts)).argsort()
    tokens = NAMES + VALUES + rng.integers(FILLERS, size=(batch, length))
    tokens[rows, 2 * slots], tokens[rows, 2 * slots + 1] = names, NAMES + values
    tokens[:, -facts:] = names[rows, asked]
    return torch.from_numpy(tokens), torch.from_numpy(values[rows, asked])


def length_at(progress: float) -> int:
    doublings = max(0, int(10 * progress) - 2)
    return min(BLOCK * COUNT << doublings, LENGTH)


def trained(attend: Attend, steps: int, name: str) -> Decoder:
    torch.manual_seed(0)
    model, rng = Decoder(attend), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1)
    for step in (bar := trange(steps, desc=name, disable=None, leave=False)):
        length = length_at(step / steps)
        tokens, answers = samples(rng, TOKENS_PER_STEP // length, length)
        logits, penalty = model(tokens)
        loss = nn.functional.cross_entropy(logits[:, -answers.shape[1] :].mT, answers)
        rate = PEAK_LEARNING_RATE * min((step + 1) / 20, 1, 2 * (1 - step / steps))
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (loss + penalty).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        bar.set_postfix(length=length, loss=f"{loss.item():.3f}", refresh=False)
    return model


@torch.no_grad()
def accuracy(model: Decoder) -> float:
    """On samples that no training has seen."""
    tokens, answers = samples(np.random.default_rng(1), 64, LENGTH)
    logits, _ = model(tokens)
    return (logits[:, -answers.shape[1] :].argmax(-1) == answers).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="of training, for each run")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be positive, got {steps}")
    print(
        f"Recalling {MOST_FACTS} facts from over {LENGTH // 2 - MOST_FACTS} tokens back. "
        f"Guessing gets 1 in {VALUES}.",
        flush=True,
    )
    for name, attend in ("window", in_window), ("top_blocks", in_top_blocks):
        print(f"{name}: accuracy {accuracy(trained(attend, steps, name)):.1%}", flush=True)


if __name__ == "__main__":
    main()
