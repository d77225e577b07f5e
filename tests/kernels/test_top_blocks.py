"""The op that chooses blocks, against a float64 ranking of one row at a time."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blocksparse._kernels import FORMAT_VERSION
from tools.cases.inputs import BLOCK_SIZES, TYPES, normal
from tools.cases.strides import stored

POSITIONS = 2**24
LEAST, MOST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Choice:
    block_size: int = 8
    count: int = 4
    causal: bool = False
    per_query: bool = False
    per_key_head: bool = False
    key_mask: np.ndarray | None = None
    q_offset: list[int] | None = None
    k_offset: list[int] | None = None

    def ids(self, run, q, k, **options):
        inputs = {"q": q, "k": k}
        if self.k_offset or (self.causal and q.shape[1] != k.shape[1]):
            inputs["q_offset"] = np.zeros(1, np.int64)  # required then
        for name, dtype in ("key_mask", bool), ("q_offset", np.int64), ("k_offset", np.int64):
            if getattr(self, name) is not None:
                inputs[name] = np.asarray(getattr(self, name), dtype)
        names = "block_size", "count", "causal", "per_query", "per_key_head"
        attributes = {"version": FORMAT_VERSION} | {
            name: int(getattr(self, name)) for name in names
        }
        (ids,) = run("BlocksparseTopBlocks", inputs, attributes, **options)
        return ids.view(np.int32)

    def shape(self, q, k):
        rows = q.shape[1] if self.per_query else -(-q.shape[1] // self.block_size)
        return len(q), rows, (k if self.per_key_head else q).shape[2], self.count

    def scores(self, q, k):
        """For each (sample, row, head), its candidates' scores by id. inf comes first."""
        batch, rows, heads, _ = self.shape(q, k)
        size, width = self.block_size, 1 if self.per_query else self.block_size
        q = q.astype(float).reshape(*q.shape[:2], heads, q.shape[2] // heads, q.shape[3])
        for sample in range(batch):
            q_first, k_first = (
                offsets[sample % len(offsets)] if offsets else 0
                for offsets in (self.q_offset, self.k_offset)
            )
            members = {}
            for n, key in enumerate(k[sample].astype(float)):
                if k_first + n >= 0 and (self.key_mask is None or self.key_mask[sample, n]):
                    members.setdefault((k_first + n) // size, []).append(key)
            means = {block: np.mean(keys, 0) for block, keys in members.items()}
            for row, head in itertools.product(range(rows), range(heads)):
                real = [n for n in range(q.shape[1])[row * width :][:width] if q_first + n >= 0]
                scores = {}
                if real:
                    query = q[sample, real, head].mean((0, 1))
                    key_head = head * k.shape[2] // heads
                    scores = {block: query @ mean[key_head] for block, mean in means.items()}
                if real and self.causal:
                    own = {(q_first + n) // size for n in real}
                    scores = {
                        block: np.inf if block in own | {0} else score
                        for block, score in scores.items()
                        if block <= max(own)
                    }
                yield (sample, row, head), scores

    def check(self, run, q, k, exact=False):
        """Unless `exact`, scores that float32 cannot tell apart may swap."""
        ids = self.ids(run, q, k)
        assert ids.shape == self.shape(q, k)
        for row, scores in self.scores(q, k):
            best = sorted(sorted(scores, key=lambda block: (-scores[block], block))[: self.count])
            taken, spare = ids[row][: len(best)].tolist(), ids[row][len(best) :]
            assert (spare == -1).all(), row
            if exact or taken == best:
                assert taken == best, row
                continue
            assert taken == sorted(set(taken) & set(scores)), row
            least = min(scores[block] for block in taken)
            assert max(scores[block] for block in scores.keys() - taken) - least < 1e-5, row
        return ids


def tensors(q_len, k_len, d=8, heads=2, kv_heads=1, batch=2, dtype="float32", seed=0):
    return normal(seed, (batch, q_len, heads, d), (batch, k_len, kv_heads, d), dtype=dtype)


every_rule = pytest.mark.parametrize(
    "choice",
    [Choice(causal=causal, per_query=one) for causal in (False, True) for one in (False, True)],
    ids=["rows", "queries", "causal rows", "causal queries"],
)


@every_rule
@pytest.mark.parametrize("per_key_head", [False, pytest.param(True, marks=pytest.mark.sanitized)])
def test_the_best_blocks_are_taken(run, choice, per_key_head):
    replace(choice, per_key_head=per_key_head).check(run, *tensors(75, 83, heads=4, kv_heads=2))


@pytest.mark.parametrize(
    ("block_size", "d", "dtype", "order"),
    [
        (8, 1, "float32", "heads first"),
        (16, 13, "bfloat16", "unaligned"),
        (32, 67, "float16", "sliced"),
        (64, 256, "bfloat16", "rows first"),
    ],
)
@pytest.mark.parametrize("per_query", [False, True])
@pytest.mark.sanitized
def test_sizes_types_and_strides(run, block_size, d, dtype, order, per_query):
    q, k = tensors(block_size + 3, 6 * block_size + 5, d, kv_heads=2, dtype=dtype)
    choice = Choice(block_size, 3, per_query=per_query)
    ids = choice.check(run, q, k)
    np.testing.assert_array_equal(choice.ids(run, stored(q, order), stored(k, order)), ids)


@pytest.mark.parametrize("count", [1, 17, 150, 202])
@pytest.mark.sanitized
def test_many_blocks(run, count):
    Choice(count=count, per_query=True).check(run, *tensors(9, 203 * 8, batch=1))


@pytest.mark.parametrize(("blocks", "count"), [(1024, 5), (1100, 5), (1100, 1050), (9000, 300)])
@pytest.mark.parametrize("causal", [False, True])
def test_a_few_rows_against_thousands_of_blocks(run, causal, blocks, count):
    """Small integers have exact scores, most of which tie."""
    rng = np.random.default_rng(0)
    q = rng.integers(-3, 4, (1, 2, 1, 3)).astype(np.float32)
    k = rng.integers(-3, 4, (1, blocks, 1, 3)).astype(np.float32).repeat(8, 1)
    mask = (rng.random((1, blocks)) < 0.98).repeat(8, 1)
    choice = Choice(8, count, causal, True, key_mask=mask, q_offset=[8 * blocks - 201])
    choice.check(run, q, k, exact=True)
    choice.check(run, *tensors(2, 8 * blocks, heads=1, batch=1))


@pytest.mark.parametrize("order", ["rows first", "heads first", "sliced"])
@pytest.mark.parametrize("per_key_head", [False, True])
def test_decoding_from_a_cache_with_holes_and_an_unwritten_end(cpu, order, per_key_head):
    q, k = tensors(2, 64 * 75, d=40, heads=6, kv_heads=2)
    mask = np.ones(k.shape[:2], bool)
    mask[0, 700], mask[1, 1000:1300] = False, False
    choice = Choice(64, 6, True, True, per_key_head, mask, q_offset=[4700, 3000])
    ids = choice.check(cpu, q, k)
    k[~mask] = k[1, 3002:] = np.nan
    np.testing.assert_array_equal(choice.ids(cpu, q, stored(k, order), threads=3), ids)


def long_rows(kind, d, blocks=1500, q_len=264):
    """Enough queries and blocks of 8 that the CPU estimates the scores from integers first."""
    rng = np.random.default_rng(0)
    q, k = normal(0, (1, q_len, 1, d), (1, blocks, 1, d))
    if kind == "close":  # a tenth of the scores differ by less than the estimates can tell
        k[:, ::10] = 2 * k[:, :1] + 1e-3 * k[:, ::10]
        k[:, 5::70] = 2 * k[:, 5:6] + 1e-6 * k[:, 5::70]
    if kind == "repeated":
        k = k[:, rng.integers(0, 200, blocks)]
    if kind == "offset":
        k += 100
    if kind == "unlike sizes":
        q *= 10 ** rng.uniform(-11, 10, (1, q_len, 1, 1))
        k *= 10 ** rng.uniform(-3, 0, (1, blocks, 1, 1))
    if kind == "odd queries":
        q[0, 5], q[0, 40, 0, 1], q[0, 70, 0, 2], q[0, 100], q[0, 130] = (
            0,
            np.nan,
            np.inf,
            1e-30,
            1e30,
        )
    if kind == "odd key":
        k[0, 700, 0, 3] = np.nan
    return q, k.repeat(8, 1)


@pytest.mark.parametrize(("d", "count", "causal"), [(64, 20, True), (37, 3, False)])
@pytest.mark.parametrize(
    "kind", ["plain", "close", "repeated", "offset", "unlike sizes", "odd queries", "odd key"]
)
def test_a_long_prompt_chooses_as_decoding_does(cpu, kind, d, count, causal):
    q, k = long_rows(kind, d)
    first = k.shape[1] - q.shape[1]
    choice = Choice(8, count, causal, True, q_offset=[first])
    ids = choice.ids(cpu, q, k)
    for row in range(0, q.shape[1], 12):
        step = replace(choice, q_offset=[first + row]).ids(cpu, q[:, row : row + 12], k)
        np.testing.assert_array_equal(step, ids[:, row : row + 12])


@pytest.mark.sanitized
def test_long_rows_take_the_best_blocks(cpu):
    """Integers have exact scores. Each sample and key head has its own scale and hidden blocks."""
    rng = np.random.default_rng(0)
    q, means = rng.integers(-40, 41, (2, 130, 4, 48)), rng.integers(-40, 41, (2, 1400, 2, 48))
    means *= np.array([[1, 4], [2, 1]])[:, None, :, None]
    real = rng.random((2, 1400)) < [[0.99], [0.7]]
    choice = Choice(count=9, per_query=True, key_mask=real.repeat(8, 1))
    ids = choice.ids(cpu, np.float32(q), np.float32(means).repeat(8, 1))
    scores = np.einsum("bihd,bnhd->bihn", q, means.repeat(2, 2), dtype=float)
    order = np.where(real[:, None, None], -scores, np.inf).argsort(kind="stable")
    np.testing.assert_array_equal(ids, np.sort(order[..., :9]))


@pytest.mark.parametrize("blocks", [40, 1100])
def test_more_nan_scores_than_ids(run, blocks):
    q, k = tensors(1, 8 * blocks, batch=1)
    k[0, 8 * 7 :: 8 * 3] = np.nan
    choice = Choice(count=4, causal=True, q_offset=[8 * blocks - 1])
    assert (choice.ids(run, q, k) == [0, 7, 10, blocks - 1]).all()


@every_rule
def test_a_tie_goes_to_the_lower_id(run, choice):
    """Means of eight small integers are exact, and so are their products."""
    rng = np.random.default_rng(0)
    q = rng.integers(-1, 2, (1, 160, 2, 2)).astype(np.float32)
    k = rng.integers(-1, 2, (1, 20, 1, 2)).astype(np.float32).repeat(8, 1)
    for keys in k, 0 * k:
        replace(choice, count=6).check(run, q, keys, exact=True)


def test_scores_far_apart_and_close_together(run):
    scores = np.float32([1 + 2**-20, -(2.0**100), 1, 2.0**100, 1 + 2**-19, -np.inf, np.inf, 0])
    q, k = np.ones((1, 1, 1, 1), np.float32), scores.repeat(8).reshape(1, -1, 1, 1)
    for count in range(1, 8):
        Choice(count=count).check(run, q, k, exact=True)
        Choice(count=count).check(run, q, k[:, :40], exact=True)


@every_rule
def test_spare_slots_hold_minus_one(run, choice):
    assert (replace(choice, count=40).check(run, *tensors(20, 20))[..., 3:] == -1).all()


@every_rule
@pytest.mark.sanitized
def test_hidden_keys_and_padding_do_not_count(run, choice):
    q, k = tensors(90, 90, batch=3)
    mask = np.random.default_rng(0).random((3, 90)) < 0.7
    mask[0, :8] = mask[0, 24:48] = mask[0, 80:] = mask[2] = False
    k[~mask] = k[1, :11] = q[1, :11] = np.nan
    offsets = [0, -11, 0]
    ids = replace(choice, key_mask=mask, q_offset=offsets, k_offset=offsets).check(run, q, k)
    assert not np.isin(ids[0], [0, 3, 4, 5, 10, 11]).any()
    assert (ids[1, 0] == -1).all() and (ids[2] == -1).all()


def test_a_nan_score_is_taken_so_that_it_shows(run):
    q, k = tensors(8, 80, batch=1)
    k[0, [30, 50]] = np.nan
    assert (Choice(count=1).ids(run, q, k) == 3).all()
    assert (Choice(count=2).ids(run, q, k) == [3, 6]).all()
    assert (Choice(count=3, causal=True, q_offset=[72]).ids(run, q, k) == [0, 3, 9]).all()


@every_rule
@pytest.mark.parametrize(
    ("q_offset", "k_offset"),
    [
        ([53], None),
        ([3, 200], None),
        ([130, 61], [67, 5]),
        ([-5, 40], [-21]),
        ([0, 60], [70, 70]),
        ([LEAST, 50], [0, LEAST]),
        ([POSITIONS - 27], [POSITIONS - 80, POSITIONS - 91]),
    ],
    ids=str,
)
def test_offsets(run, choice, q_offset, k_offset):
    replace(choice, count=3, q_offset=q_offset, k_offset=k_offset).check(run, *tensors(27, 80))


BAD_OFFSETS = [
    *[("q_offset", value) for value in (-1, LEAST, POSITIONS - 9, 2**32, MOST)],
    *[("k_offset", value) for value in (POSITIONS - 49, 2**32, MOST)],
]


@pytest.mark.parametrize(("name", "value"), BAD_OFFSETS)
def test_the_cpu_names_a_bad_offset(cpu, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value}"):
        Choice(**{name: [0, value]}).ids(cpu, *tensors(10, 50))


@pytest.mark.parametrize(("name", "value"), BAD_OFFSETS)
def test_on_a_gpu_a_sample_with_a_bad_offset_gets_no_ids(cuda, name, value):
    ids = Choice(**{name: [0, value]}).ids(cuda, *tensors(10, 50))
    assert (ids[0] >= 0).all() and (ids[1] == -1).all()


def test_causal_needs_room_for_the_blocks_that_come_first(run):
    with pytest.raises(ValueError, match="count must be at least 3"):
        Choice(count=2, causal=True).ids(run, *tensors(10, 10))


@every_rule
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_tensors(run, choice, batch, q_len, k_len):
    choice.check(run, *tensors(q_len, k_len, batch=batch))


@pytest.mark.parametrize("per_key_head", [False, True])
def test_no_later_token_sways_a_causal_query(run, per_key_head):
    """The blocks hold the same keys in other orders, so that rounding alone ranks them."""
    rng = np.random.default_rng(0)
    q, block = tensors(160, 8, d=20, batch=1)
    k = np.concatenate([rng.permutation(block, axis=1) for _ in range(20)], 1)
    choice = Choice(count=5, causal=True, per_query=True, per_key_head=per_key_head)
    ids = choice.ids(run, q, k)
    for end, later in (131, 1e30), (100, np.nan), (61, -3):
        q[:, end:] = k[:, end:] = later
        np.testing.assert_array_equal(choice.ids(run, q, k)[:, :end], ids[:, :end])
        np.testing.assert_array_equal(choice.ids(run, q[:, :end], k[:, :end]), ids[:, :end])


@every_rule
def test_threads_do_not_change_the_ids(cpu, choice):
    q, k = tensors(1100, 1100, d=32, kv_heads=2)
    one, many = (choice.ids(cpu, q, k, threads=threads) for threads in (1, 5))
    np.testing.assert_array_equal(one, many)


@st.composite
def cases(draw):
    size, causal = draw(st.sampled_from(BLOCK_SIZES)), draw(st.booleans())
    kv_heads, k_len = draw(st.integers(1, 2)), draw(st.integers(0, 12 * size))
    seed = draw(st.integers(0, 2**16))
    q, k = tensors(
        draw(st.integers(1, 70)),
        k_len,
        d=draw(st.integers(1, 40)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        dtype=draw(st.sampled_from(TYPES)),
        seed=seed,
    )

    def offsets(least, most):
        return st.lists(st.integers(least, most), min_size=1, max_size=2)

    k_offset = draw(st.none() | offsets(-70, 140))
    share = draw(st.sampled_from([None, 0.9, 0.1]))
    choice = Choice(
        block_size=size,
        count=draw(st.integers(3 if causal else 1, 7)),
        causal=causal,
        per_query=draw(st.booleans()),
        per_key_head=draw(st.booleans()),
        key_mask=share and np.random.default_rng(seed).random((2, k_len)) < share,
        q_offset=draw(offsets(-20 if k_offset else 0, 12 * size) | st.none()),
        k_offset=k_offset,
    )
    return choice, q, k


@settings(max_examples=40)
@given(case=cases())
def test_any_choice(run, case):
    choice, q, k = case
    choice.check(run, q, k)
