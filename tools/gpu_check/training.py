"""Trains the demo's model with attention in bfloat16. It must beat the bigram model."""

import sys
import time
from pathlib import Path
from statistics import mean

import torch

import lm_task
import lm_torch
from tools.harness.device import DEVICE, DRY_RUN
from tools.harness.journal import record

STEPS, REPORT_EVERY, CONTEXT = (2, 1, 128) if DRY_RUN else (1000, 200, lm_task.CONTEXT)


def main() -> None:
    results = Path(sys.argv[1])
    training, held_out = lm_task.split_text(lm_task.help_topics())
    held_out = held_out[:1, : CONTEXT + 1] if DRY_RUN else held_out
    torch.manual_seed(0)
    model, losses, start = (
        lm_torch.LanguageModel(torch.bfloat16).to(DEVICE),
        [],
        time.perf_counter(),
    )
    for step, loss in enumerate(lm_torch.training_losses(model, training, STEPS, CONTEXT), 1):
        losses.append(loss)
        if step % REPORT_EVERY == 0:
            row = {"table": "training", "step": step, "bits per byte": mean(losses[-REPORT_EVERY:])}
            record(results, row | {"tokens/s": step * CONTEXT / (time.perf_counter() - start)})
    with torch.no_grad():
        bits = lm_torch.bits_per_byte(model, held_out).item()
    bigram = lm_task.bigram_bits_per_byte(training, held_out)
    record(results, {"table": "held out", "bits per byte": bits, "bigram model": bigram})
    # A dry run's few steps can only improve on the untrained model.
    rival, its_bits = ("untrained", losses[0]) if DRY_RUN else ("bigram", bigram)
    if not bits < its_bits:
        sys.exit(f"{bits:.3f} bits per byte do not beat the {rival} model's {its_bits:.3f}.")


if __name__ == "__main__":
    main()
