"""Trains the demo's model on local workers, and compares their losses with those of one worker.

With `sequence`, each worker holds some of the tokens of one sequence. With `batch`, each holds a
whole sequence of its own. The workers listen on 127.0.0.1 only. Needs `pip install ".[torch]"`.
"""

import argparse
import os
import sys
import tempfile
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import blocksparse as bs
import lm_task as task
from lm_torch import LAYOUT, LanguageModel, bits_per_byte, training_losses

TRAINING, _ = task.split_text(task.help_topics())
MOST_DIFFERENCE = 1e-3  # in bits per byte; the order of sums differs, and training amplifies that


def losses_on_one_sequence(steps: int) -> list[float]:
    partition = LAYOUT.partition(dist.get_world_size())
    own = partition.positions[dist.get_rank()]
    # Attention alone mixes tokens. All else works on this worker's rows, given their positions.
    model = LanguageModel(attend=partial(bs.sharded_attention, partition=partition))
    # The workers have equally many tokens, so the mean of their gradients is that of the whole.
    model = nn.parallel.DistributedDataParallel(model)
    return list(training_losses(model, TRAINING, steps, loss_of=partial(bits_per_byte, rows=own)))


def losses_on_a_batch(steps: int) -> list[float]:
    def loss_of(model: nn.Module, windows: np.ndarray) -> torch.Tensor:
        return bits_per_byte(model, windows[None, dist.get_rank()])

    model = nn.parallel.DistributedDataParallel(LanguageModel())
    return list(
        training_losses(model, TRAINING, steps, batch=dist.get_world_size(), loss_of=loss_of)
    )


def work(rank: int, options: argparse.Namespace, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // options.workers))
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=options.workers, rank=rank)
    torch.manual_seed(0)
    train = losses_on_one_sequence if options.split == "sequence" else losses_on_a_batch
    np.save(f"{folder}/{rank}.npy", train(options.steps))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", nargs="?", choices=("sequence", "batch"), default="sequence")
    parser.add_argument("--workers", type=int, default=2, choices=(1, 2, 4, 8))
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be positive, got {options.steps}")
    with tempfile.TemporaryDirectory() as folder:
        arguments = options, folder
        torch.multiprocessing.start_processes(work, arguments, options.workers, start_method="fork")
        together = np.mean([np.load(f"{folder}/{n}.npy") for n in range(options.workers)], axis=0)

    torch.manual_seed(0)
    batch = options.workers if options.split == "batch" else 1
    alone = list(training_losses(LanguageModel(), TRAINING, options.steps, batch=batch))
    print(f"step  one worker  {options.workers} workers")
    for step, (first, second) in enumerate(zip(alone, together, strict=True)):
        print(f"{step:4}{first:12.6f}{second:11.6f}")
    if not np.allclose(alone, together, rtol=0, atol=MOST_DIFFERENCE):
        sys.exit(f"The losses differ by more than {MOST_DIFFERENCE} bits per byte.")


if __name__ == "__main__":
    main()
