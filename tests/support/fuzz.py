"""Gives the raw ops damaged tables, shapes and attributes."""

import numpy as np

from tests.support.attention_cases import EVERY_OPTION, AttentionCase
from tests.support.chain_cases import ChainCase

EXTREMES = [0, 1, 2, 7, 8, 63, 2**24, 2**31 - 1, 2**31, 2**32 - 1, -1, -(2**63), 2**63 - 1]


def _sound_calls(run):
    calls = []

    def record(op, inputs, attributes):
        calls.append((op, inputs, attributes))
        return run(op, inputs, attributes)

    ChainCase(8, 20, 30, 8, 8, key_mask=True, autoregress_at_key=5).check(record)
    ChainCase(32, 40, 70, 5, 3, "float16", "bfloat16").check(record)
    AttentionCase(8, 20, 30, 8, 8, "bfloat16", **EVERY_OPTION).check(record)
    AttentionCase(64, 70, 70, 5, 3, "float16").check(record)
    AttentionCase(16, 2, 30, 8, 8, shared=True, **EVERY_OPTION).check(record)
    return calls + 2 * calls[-6:]


def _damage(rng, inputs, attributes):
    def extreme():
        return (
            EXTREMES[rng.integers(len(EXTREMES))] if rng.random() < 0.5 else int(rng.integers(12))
        )

    name, kind = rng.choice(list(inputs)), rng.random()
    if kind < 0.7:
        name = rng.choice(
            [name for name, x in inputs.items() if x.dtype.kind in "iu" and x.size] or [name]
        )
        inputs[name] = x = inputs[name].copy()
        for _ in range(rng.integers(1, 6) if x.size and x.dtype.kind in "iu" else 0):
            x.flat[rng.integers(x.size)] = np.int64(extreme()).astype(x.dtype)
    elif kind < 0.85:
        shape = [max(0, n + rng.choice([0, 0, 0, -1, 1, -n])) for n in inputs[name].shape]
        inputs[name] = np.resize(inputs[name], shape if rng.random() < 0.9 else shape[1:])
    elif kind < 0.88:
        del inputs[name]
    else:
        name = rng.choice([name for name, x in attributes.items() if not isinstance(x, str)])
        real = isinstance(attributes[name], float)
        attributes[name] = (
            float(rng.choice([np.nan, np.inf, -1, 0.5, 1e-30])) if real else extreme()
        )


def fuzz(run, rounds):
    """Each call must be refused or give results. It must do nothing else, such as crash."""
    rng, calls, refused = np.random.default_rng(0), _sound_calls(run), 0
    for _ in range(rounds):
        op, inputs, attributes = calls[rng.integers(len(calls))]
        inputs, attributes = dict(inputs), dict(attributes)
        for _ in range(rng.integers(1, 3)):
            _damage(rng, inputs, attributes)
        try:
            run(op, inputs, attributes)
        except ValueError:
            refused += 1
    assert 0.1 < refused / rounds < 0.9, "the damage must reach both the checks and the kernels"
