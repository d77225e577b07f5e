import copy
import pickle

import numpy as np
import pytest

import blocksparse as bs
from tests.sharded.problems import random_mask, special_masks

WINDOW = "causal & (window(512, 0) | sinks(4))"


@pytest.mark.parametrize("seed", range(40))
def test_the_devices_layouts_show_what_the_whole_one_shows(seed):
    rng = np.random.default_rng(seed)
    count, size = int(rng.integers(1, 8)), int(rng.choice([8, 16]))
    mask = random_mask(rng, count * size * int(rng.integers(1, 8)), size)
    layout = bs.Layout.from_mask(mask, size)
    partition, blocks = layout.partition(count), layout.to_blocks()
    assert (np.sort(partition.positions, None) == np.arange(mask.shape[1])).all()
    for device, own in enumerate(partition.positions):
        rows = own[::size] // size
        needed = np.setdiff1d(np.flatnonzero(blocks[:, rows].any((0, 1))), rows)
        assert partition.num_computed[device] == blocks[:, rows].sum() * size**2
        assert partition.num_received[device] == len(needed) * size
        received = partition.positions.reshape(-1, size)[partition._deal.received(device)].ravel()
        assert (np.sort(received[::size]) == needed * size).all()
        parts = {"own": own, "all": np.append(own, received), "received": received}
        for keys in list(parts)[: 2 + partition.num_received.any()]:
            got = partition._layout_of(device, keys)
            want = mask[:, own][:, :, parts[keys]]
            want = np.pad(want, [(0, 0), (0, 0), (0, got.shape[2] - want.shape[2])])
            assert got == bs.Layout.from_mask(want, size)


@pytest.mark.parametrize(
    ("text", "most_received"), [("causal", 1), (WINDOW, 0.1), ("causal & fixed(512, 64)", 0.125)]
)
def test_work_is_even_and_few_keys_travel(text, most_received):
    partition = bs.patterns.parse(text).layout(32768).partition(4)
    assert partition.num_computed.max() <= 1.05 * partition.num_computed.mean()
    assert partition.num_received.max() <= most_received * 24576


def test_documents_of_very_different_lengths_are_balanced():
    ids = np.repeat(np.arange(9), [256, *[32] * 8])
    work = bs.Layout(np.tril(ids[:, None] == ids), 64).partition(8).num_computed
    assert work.max() <= 1.05 * work.mean()


def test_only_a_long_exchange_is_overlapped():
    def overlaps(text):
        return bs.patterns.parse(text).layout(32768).partition(4)._deal.gains_from_overlap

    assert overlaps("causal") and not overlaps(WINDOW)


@pytest.mark.parametrize("name", ["all keys travel", "the first device receives nothing"])
def test_the_frameworks_tests_reach_the_overlap(name):
    assert (
        bs.Layout.from_mask(special_masks(2, blocks=3)[name]).partition(2)._deal.gains_from_overlap
    )


def test_a_reordered_layout_is_dealt_out_like_the_plain_one():
    pattern = bs.patterns.parse("causal & strided(64)")
    plain, reordered = (pattern.layout(4096, reorder=x).partition(2) for x in (False, True))
    assert reordered._layout._passes
    assert (plain.positions == reordered.positions).all()
    assert plain._layout_of(1, "all") == reordered._layout_of(1, "all")


def test_it_is_a_value():
    partition, equal = (bs.patterns.causal().layout(256, block_size=16).partition(2) for _ in "ab")
    assert partition == equal != equal._layout.partition(4) and hash(partition) == hash(equal)
    assert pickle.loads(pickle.dumps(partition)) == partition == copy.deepcopy(partition)
    partition.positions[:] = 0
    assert (partition.positions == equal.positions).all()


@pytest.mark.parametrize(
    ("lengths", "count", "error", "message"),
    [
        ((1000, 1000), 4, ValueError, "multiple of 256, got 1,000; pad .* by 24 tokens to 1,024"),
        ((128, 256), 2, ValueError, "square layout, got 128 queries and 256 keys"),
        ((128, 128), 0, ValueError, "count must be from 1"),
        ((128, 128), 2.0, TypeError, "count must be a whole number"),
    ],
)
def test_errors(lengths, count, error, message):
    with pytest.raises(error, match=message):
        bs.Layout.from_mask(np.ones(lengths, bool)).partition(count)
