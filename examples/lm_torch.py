"""The model of train_lm.py and its training, in PyTorch. `make gpu-check` trains it on a GPU."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

import lm_task as task
from blocksparse.torch import attention
from lm_task import CONTEXT, LAYERS, WIDTH

LAYOUT = task.PATTERN.layout(CONTEXT, block_size=task.BLOCK)
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Rows = slice | np.ndarray  # the positions of the tokens, if a worker holds only some
ALL = slice(None)
_ON_ONE_DEVICE = partial(attention, layout=LAYOUT)


def _dense(inputs: int, outputs: int) -> nn.Linear:
    """Starts as a dense layer of Keras does."""
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class RotaryAttention(nn.Module):
    def __init__(self, dtype: torch.dtype, attend: Attend) -> None:
        super().__init__()
        self.dtype, self.attend = dtype, attend
        self.query, self.key, self.value, self.output = (_dense(WIDTH, WIDTH) for _ in range(4))
        angles = torch.arange(CONTEXT)[:, None, None] * torch.tensor(task.ROTARY_FREQUENCIES)
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)

    def _rotated(self, x: torch.Tensor, rows: Rows) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        cos, sin = (of_all[rows][: x.shape[1]] for of_all in (self.cos, self.sin))
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    def forward(self, x: torch.Tensor, rows: Rows) -> torch.Tensor:
        projections = self.query, self.key, self.value
        q, k, v = (project(x).unflatten(-1, (task.HEADS, -1)) for project in projections)
        q, k, v = (
            each.to(self.dtype) for each in (self._rotated(q, rows), self._rotated(k, rows), v)
        )
        return self.output(self.attend(q, k, v).flatten(2).to(x.dtype))


class LanguageModel(nn.Module):
    def __init__(
        self, attention_type: torch.dtype = torch.float32, attend: Attend = _ON_ONE_DEVICE
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        nn.init.normal_(self.embed.weight, std=task.EMBEDDING_STDDEV)
        self.norms = nn.ModuleList(
            nn.LayerNorm(WIDTH, task.NORM_EPSILON) for _ in range(2 * LAYERS + 1)
        )
        self.attentions = nn.ModuleList(
            RotaryAttention(attention_type, attend) for _ in range(LAYERS)
        )
        self.mixers = nn.ModuleList(
            nn.Sequential(
                _dense(WIDTH, task.MIXER_WIDTH), nn.ReLU(), _dense(task.MIXER_WIDTH, WIDTH)
            )
            for _ in range(LAYERS)
        )
        self.head = _dense(WIDTH, 256)

    def forward(self, tokens: torch.Tensor, rows: Rows = ALL) -> torch.Tensor:
        x = self.embed(tokens)
        for n, (attend, mixer) in enumerate(zip(self.attentions, self.mixers, strict=True)):
            x = x + attend(self.norms[2 * n](x), rows)
            x = x + mixer(self.norms[2 * n + 1](x))
        return self.head(self.norms[-1](x))


def bits_per_byte(model: nn.Module, windows: np.ndarray, rows: Rows = ALL) -> torch.Tensor:
    """The loss of predicting each byte of `[batch, length + 1]` from those before it."""
    tokens = torch.tensor(windows, dtype=torch.int64, device=next(model.parameters()).device)
    logits, targets = model(tokens[:, :-1][:, rows], rows), tokens[:, 1:][:, rows]
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) / math.log(2)


def training_losses(
    model: nn.Module,
    training: np.ndarray,
    steps: int,
    context: int = CONTEXT,
    batch: int = 1,
    loss_of: Callable[[nn.Module, np.ndarray], torch.Tensor] = bits_per_byte,
) -> Iterator[float]:
    """Takes a step on a batch of random windows for each loss that is drawn."""
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, task.BETA_2), eps=1e-7, weight_decay=task.WEIGHT_DECAY
    )
    all_starts = np.random.default_rng(0).integers(len(training) - context, size=(steps, batch, 1))
    for step, starts in enumerate(all_starts):
        optimizer.param_groups[0]["lr"] = task.learning_rate(step, step / steps)
        optimizer.zero_grad()
        loss = loss_of(model, training[starts + np.arange(context + 1)])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), task.CLIP_NORM)
        optimizer.step()
        yield loss.item()
