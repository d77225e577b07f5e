"""What only the emulator can tell about the kernels that gather the queries of a key block."""

from dataclasses import replace

import pytest

from tools import emulator
from tools.cases.oracle import assert_same_bits
from tools.cases.selection import GATHERED, PerQuery
from tools.emulator.counts import per_query_counts

pytestmark = pytest.mark.slow

LAUNCHES_PER_CHUNK = 6, 10  # forward and backward


def checked(case, tolerance=None, **settings):
    """The case's results, and the counters of its forward and its backward pass."""
    counters = []

    def run(*call):
        emulator.controls().take_counters()
        results = emulator.run(*call, **settings)
        counters.append(emulator.controls().take_counters())
        return results

    return case.check(run, tolerance), counters


def chunks(counters):
    return [x.launches / each for x, each in zip(counters, LAUNCHES_PER_CHUNK, strict=True)]


@pytest.mark.parametrize("case", GATHERED.values(), ids=list(GATHERED))
def test_schedule_and_memory_accesses(case):
    results, counters = checked(case)
    assert chunks(counters) == [1, 1]
    assert_same_bits(checked(case, reversed=True)[0], results)
    for of_pass in counters:
        assert of_pass.bank_conflicts == 0
        narrow = {name for name, count in of_pass.narrow_accesses.items() if count}
        assert narrow <= {"lse", "d_lse", "d_scale", "blocks", "workspace"}


def test_tf32():
    _, counters = checked(GATHERED["float32"], 2e-3, allow_tf32=True)
    exact = checked(GATHERED["float32"])[1]
    assert [3 * x.matrix_flops for x in counters] == [x.matrix_flops for x in exact]


@pytest.mark.parametrize(("heads", "id_heads"), [(1, 1), (2, 2), (3, 1), (8, 1)])
@pytest.mark.parametrize("size", [16, 32, 64])
def test_matrix_work_follows_the_choices(size, heads, id_heads):
    tokens, blocks = (640, 3) if size == 64 else (512, 4)
    counts = per_query_counts(size, tokens, blocks, heads, id_heads)
    assert 1 <= counts["backward"] <= 1.5
    if heads < 4:
        assert 1 <= counts["forward"] <= 1.5


@pytest.mark.parametrize(("heads", "tokens"), [(1, 1024), (4, 512)])
def test_a_block_of_8_fills_half_of_four_products(heads, tokens):
    assert 9 / 5 <= per_query_counts(8, tokens, 16, heads)["backward"] <= 2


def test_a_selection_of_all_blocks_goes_by_tables():
    assert 7 / 5 <= per_query_counts(32, 256, 8, heads=1)["backward"] <= 2


@pytest.mark.parametrize(
    "case",
    [
        PerQuery(64, 300, 500, 72, 72, "float16", count=2, batch=3, kv_heads=3, group=1),
        PerQuery(64, 3000, 192, 72, 72, "float16", count=1, group=3, id_heads="kv_heads"),
    ],
    ids=["of heads", "of queries"],
)
def test_a_small_chip_works_in_more_chunks(case):
    results, counters = checked(case, multiprocessors=1)
    assert all(count >= 2 and count % 1 == 0 for count in chunks(counters))
    assert_same_bits(checked(case, multiprocessors=1, reversed=True)[0], results)
    assert_same_bits(checked(case)[0][:3], results[:3])


def test_a_long_list_is_shared_out():
    """Each share reads the keys of its block."""
    case = replace(GATHERED["long lists"], ids="ascending")
    block_bytes, lists = 64 * case.d * 2, 3
    for counters in checked(case)[1]:
        assert counters.global_bytes["k"] >= 2 * lists * block_bytes
