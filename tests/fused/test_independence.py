"""Under `top_blocks` with its defaults, each token gets what it would get in its text alone."""

import itertools

import numpy as np
import pytest

import blocksparse as bs
from tests.fused.selected import SIZE, top_ids, visible
from tools.cases import oracle
from tools.cases.inputs import normal

torch = pytest.importorskip("torch")

COUNT = 4


def joined(parts, padding):
    """Of `[3, 1, length, heads, size]`, and of numbers that stand for so many rows of `padding`."""
    rows = [np.full((3, 1, x, 2, 8), padding, np.float32) if np.ndim(x) == 0 else x for x in parts]
    return np.concatenate(rows, 2)


# Each way yields calls: q, k, v, the options, and the pieces of texts that the queries are. A
# piece is (text, its first position, length, sample, first row, blocks before the text's first).


def in_a_batch(rng, texts, by_offsets):
    """key_mask alone moves the blocks' borders, unless it hides whole blocks."""
    lengths = np.array([x.shape[2] for x in texts])
    left = rng.integers(0, 40, len(texts)) if by_offsets else SIZE * rng.integers(0, 4, len(texts))
    width = (left + lengths).max() + rng.integers(20)
    parts = zip(left, texts, width - left - lengths, strict=True)
    q, k, v = np.concatenate([joined(x, np.nan) for x in parts], 1)
    options = {"key_mask": ~np.isnan(k[:, :, 0, 0])}
    if by_offsets:
        options = {"key_mask": np.arange(width) < (left + lengths)[:, None]}
        options |= {"q_offset": -left, "k_offset": -left}
    skipped = 0 * left if by_offsets else left // SIZE
    yield q, k, v, options, [(n, 0, lengths[n], n, left[n], skipped[n]) for n in range(len(texts))]


def padded_by_offsets(rng, texts):
    return in_a_batch(rng, texts, True)


def padded_by_a_mask(rng, texts):
    return in_a_batch(rng, texts, False)


def packed(rng, texts):
    bounds = np.cumsum([0, *(x.shape[2] for x in texts)])
    pieces = [(n, 0, x.shape[2], 0, bounds[n], 0) for n, x in enumerate(texts)]
    yield *joined([*texts, rng.integers(9)], np.nan), {"cu_seqlens": bounds}, pieces


def in_segments(rng, texts):
    """Each text starts a block, and the rest of its last block is another document's."""
    parts = [part for x in texts for part in (x, -x.shape[2] % SIZE)]
    lengths = [x if np.ndim(x) == 0 else x.shape[2] for x in parts]
    starts = np.cumsum([0, *lengths])[::2]
    ids = rng.permutation(len(parts)).repeat(lengths)[None]
    pieces = [(n, 0, x.shape[2], 0, starts[n], starts[n] // SIZE) for n, x in enumerate(texts)]
    yield *joined(parts, 30), {"segment_ids": ids}, pieces


def cuts(rng, length):
    """Into three chunks and some single steps."""
    return np.sort([0, *rng.integers(0, length, 2), *np.arange(length - 2, length + 1).clip(0)])


def against_a_cache(rng, texts):
    for n, x in enumerate(texts):
        for first, end in itertools.pairwise(np.unique(cuts(rng, x.shape[2]))):
            _, k, v = joined([x[:, :, :end], x.shape[2] + 9 - end], np.nan)
            yield x[0, :, first:end], k, v, {"q_offset": first}, [(n, first, end - first, 0, 0, 0)]


def in_packed_chunks(rng, texts):
    for firsts, ends in itertools.pairwise(np.transpose([cuts(rng, x.shape[2]) for x in texts])):
        spare = rng.integers(0, 12, len(texts))
        spans = list(zip(texts, firsts, ends, spare, strict=True))
        q = joined([x[:, :, first:end] for x, first, end, _ in spans], 0)[0]
        _, k, v = joined([part for x, _, end, n in spans for part in (x[:, :, :end], n)], np.nan)
        bounds = [np.append(0, x.cumsum()) for x in (ends - firsts, ends + spare)]
        pieces = [
            (n, firsts[n], ends[n] - firsts[n], 0, bounds[0][n], 0) for n in range(len(texts))
        ]
        yield q, k, v, {"cu_seqlens": bounds, "q_offset": firsts}, pieces


def before_other_tokens(rng, texts):
    for n, x in enumerate(texts):
        later = 9 * rng.standard_normal((3, 1, rng.integers(1, 50), 2, 8), np.float32)
        yield *joined([x, later], 0), {}, [(n, 0, x.shape[2], 0, 0, 0)]


def alone(x, causal):
    """The ids and the output, in float64."""
    ids, at = top_ids(*x[:2], COUNT, causal=causal), np.arange(x.shape[2])
    seen = visible(ids, at, at, causal, True, heads=2)
    return ids[0], oracle.attention(*x, x[0], seen, 8**-0.5)[0][0]


ANY_RULE = padded_by_offsets, padded_by_a_mask, packed, in_segments
CAUSAL = against_a_cache, in_packed_chunks, before_other_tokens
WAYS = [*((way, False) for way in ANY_RULE), *((way, True) for way in ANY_RULE + CAUSAL)]


@pytest.mark.parametrize(("way", "causal"), WAYS)
def test_a_text_gets_what_it_would_alone(tensor, way, causal):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(1, 130, rng.integers(1, 5))
        texts = normal(seed, *[(3, 1, n, 2, 8) for n in lengths])
        wanted, tokens = [alone(x, causal) for x in texts], 0
        for *floats, options, pieces in way(rng, texts):
            q, k, v = map(tensor, floats)
            chosen = bs.top_blocks(q, k, SIZE, COUNT, causal=causal, **options)
            ids, out = (
                x.cpu().numpy() for x in (chosen.blocks, bs.attention(q, k, v, chosen, **options))
            )
            for text, first, length, sample, row, skipped in pieces:
                want_ids, want = (x[first : first + length] for x in wanted[text])
                own = sample, slice(row, row + length)
                np.testing.assert_array_equal(ids[own], want_ids + skipped * (want_ids >= 0))
                oracle.assert_close(out[own], want)
                tokens += length
        assert tokens == lengths.sum()
