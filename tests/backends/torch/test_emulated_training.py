"""The demo's model learns its text through the CUDA kernels as it does through the CPU's."""

from itertools import islice

import pytest

import lm_task
from tools import emulator
from tools.cases.oracle import assert_close

torch = pytest.importorskip("torch")
import lm_torch  # noqa: E402
from blocksparse._backends.torch import calls, eager  # noqa: E402

STEPS, CONTEXT = 8, 512  # a step on the whole context would take the emulator ten times as long


def first_steps(dtype):
    """The losses at the start of a long training, and the gradients of the last of those steps."""
    torch.manual_seed(0)
    model, (training, _) = lm_torch.LanguageModel(dtype), lm_task.split_text(lm_task.help_topics())
    losses = list(islice(lm_torch.training_losses(model, training, 1000, CONTEXT), STEPS))
    return losses, [x.grad for x in model.parameters() if x.ndim == 2]


@pytest.mark.parametrize(
    ("dtype", "hopper_passes", "loss_error", "gradient_error"),
    [
        pytest.param(torch.float32, 0, 1e-4, 2e-3, marks=pytest.mark.exhaustive),
        pytest.param(torch.bfloat16, 3, 1e-3, 1.5e-2, marks=pytest.mark.slow),
    ],
)
def test_the_demo_trains_with_the_losses_of_the_cpu(
    monkeypatch, dtype, hopper_passes, loss_error, gradient_error
):
    cpu_losses, cpu_gradients = first_steps(dtype)
    monkeypatch.setattr(calls, "_kernels", emulator.kernels())
    monkeypatch.setattr(calls, "_runner", calls._runner.__wrapped__)  # which keeps none
    monkeypatch.setattr(eager, "_ON_CPU", eager._Eager(calls.CPU))  # which has no runners yet
    emulator.controls().take_counters()
    before = emulator.kernels().hopper_launches()
    losses, gradients = first_steps(dtype)

    assert emulator.kernels().hopper_launches() - before == STEPS * lm_task.LAYERS * hopper_passes
    counters = emulator.controls().take_counters()
    forward_flops = 4 * lm_task.WIDTH * lm_torch.LAYOUT.to_mask()[0, :CONTEXT].sum()
    assert counters.matrix_flops >= STEPS * lm_task.LAYERS * 3.5 * forward_flops
    assert losses == pytest.approx(cpu_losses, abs=loss_error)
    assert losses[-1] < losses[0] - 0.5
    # Adam would hide a gradient that is wrong by a factor.
    assert_close(gradients, cpu_gradients, gradient_error)
