"""Gives the raw ops damaged tables, shapes, attributes, offsets, bounds and pages."""

from dataclasses import replace

import numpy as np

from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.biases import Biases
from tools.cases.chain import ChainCase
from tools.cases.masks import Mask
from tools.cases.placements import Packed, Paged, Shifted
from tools.cases.selection import DenseCase, SelectionCase

EXTREMES = [0, 1, 2, 7, 8, 63, 2**24, 2**31 - 1, 2**31, 2**32 - 1, -1, -(2**63), 2**63 - 1]
PLACES = ["q_offset", "k_offset", "q_bounds", "k_bounds", "page_table", "k_lengths"]

_CHAIN_CASES = [
    ChainCase(8, 20, 30, 8, 8, key_mask=True, autoregress_at_key=5),
    ChainCase(32, 40, 70, 5, 3, "float16", "bfloat16"),
]
_MANY_QUERIES = AttentionCase(8, 20, 30, 8, 8, "bfloat16", **EVERY_OPTION)
_FEW_QUERIES = AttentionCase(16, 2, 30, 8, 8, shared=True, **EVERY_OPTION)
_FUSED_CASES = [_MANY_QUERIES, _FEW_QUERIES, AttentionCase(64, 70, 70, 5, 3, "float16")]
_BIASED = replace(_MANY_QUERIES, biases=Biases(reach=5, broadcast=(0,), narrow=True))
_FUSED_CASES += [_BIASED, replace(_FEW_QUERIES, biases=Biases(reach=40, broadcast=(1, 2)))]
_PLACED_CASES = [
    replace(case, placement=placement, memory="mixed")
    for case in (_MANY_QUERIES, _FEW_QUERIES, _BIASED)
    for placement in (
        Shifted((-1, 11), (5, -9)),
        Packed((case.q_len, 0, 1), (30, 4, 17), padding=(2, 3)),
        Paged((40, 9), missing=0.2),
    )
]
_SELECTED_CASES = [
    SelectionCase(
        **vars(case), causal=n % 2 == 0, per_query=n % 4 < 2 or isinstance(case.placement, Packed)
    )
    for n, case in enumerate([*_FUSED_CASES, *_PLACED_CASES])
]
_MASKED_CASES = [
    replace(case, mask=Mask((1,) if n % 2 else ()))
    for n, case in enumerate([*_FUSED_CASES[:3], *_PLACED_CASES[:6], *_SELECTED_CASES[5:8]])
]
_MASKED_CASES += [DenseCase(**vars(case), causal=True) for case in _MASKED_CASES[2:9]]


def _sound_calls(run, cases):
    calls = []

    def record(op, inputs, attributes):
        calls.append((op, inputs, attributes))
        return run(op, inputs, attributes)

    for case in cases:
        case.check(record)
    return calls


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


def _misplace(rng, inputs, attributes):
    """Changes one number by a little, or to where a sum or a narrowing cast would wrap."""
    name = rng.choice([name for name in PLACES if name in inputs])
    inputs[name] = x = inputs[name].copy()
    at = rng.integers(x.size)
    old = int(x.flat[at])
    bases = [old] * 6 + [attributes.get(length, 2**24) for length in ("q_len", "k_len")]
    bases += [0, old + 2**32, old - 2**32, 2**31, -(2**31), 2**63, 2**63]
    value = bases[rng.integers(len(bases))] + int(rng.choice([-20, -2, -1, 0, 1, 2, 20]))
    x.flat[at] = (value + 2**63) % 2**64 - 2**63


def _refused_share(run, calls, damage, rounds):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(rounds):
        op, inputs, attributes = calls[rng.integers(len(calls))]
        inputs, attributes = dict(inputs), dict(attributes)
        for _ in range(rng.integers(1, 3)):
            damage(rng, inputs, attributes)
        try:
            run(op, inputs, attributes)
        except ValueError:
            refused += 1
    return refused / rounds


def fuzz(run, rounds, *, is_cpu):
    """Each call must be refused or give results. It must do nothing else, such as crash."""
    kinds = _CHAIN_CASES, _FUSED_CASES, _PLACED_CASES, _SELECTED_CASES, _MASKED_CASES
    chain, fused, placed, selected, masked = (_sound_calls(run, cases) for cases in kinds)
    share = _refused_share(run, chain + 3 * fused + placed + selected + masked, _damage, rounds)
    assert 0.1 < share < 0.9, "the damage must reach both the checks and the kernels"
    placed += [call for call in selected + masked if "q_offset" in call[1]]
    share = _refused_share(run, placed, _misplace, rounds // 2)
    assert 0.1 < share < 0.9 if is_cpu else share == 0, "a GPU does not wait for these values"
