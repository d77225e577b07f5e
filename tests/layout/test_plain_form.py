"""A reordered layout builds its plain form late, and may be too large to have one."""

import copy
from unittest import mock

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._cli import main
from tests.layout.test_reordered_files import arrays_in
from tests.test_pickles import again
from tools.cases.reordering import reordered
from tools.harness.processes import ROOT

torch = pytest.importorskip("torch")

KEPT = ROOT / "tests/data/layout_v3.npz"


def sliding_tiles(grid, tile, windows, text):
    video = int(np.prod(grid))
    heads = (
        P.neighborhood(grid, np.multiply(x, tile), border="shift", stride=tile, suffix=text)
        for x in windows
    )
    return P.per_head(*heads) | ~(P.block_diagonal(video) & P.sinks(video))


def seen_by(queries, keys, grid, tile, window):
    """Bool [queries, keys]: a window of whole tiles, which moves inwards at a border."""
    video, visible = int(np.prod(grid)), True
    own, other = (np.unravel_index(np.minimum(x, video - 1), grid) for x in (queries, keys))
    for x, y, extent, size, tiles in zip(own, other, grid, tile, window, strict=True):
        first = np.clip(x // size - tiles // 2, 0, extent // size - tiles)[:, None]
        visible = visible & (first <= y // size) & (y // size < first + tiles)
    return visible | (queries[:, None] >= video) | (keys >= video)


def check_rows(layout, queries, length, grid, tile, windows):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, length, len(windows), 8, generator=generator)
    out = bs.attention(q, k, v, layout)
    for head, window in enumerate(windows):
        visible = torch.tensor(seen_by(queries, np.arange(length), grid, tile, window))
        scores = q[0, queries, head].double() @ k[0, :, head].double().T / 8**0.5
        want = scores.masked_fill(~visible, -np.inf).softmax(1) @ v[0, :, head].double()
        torch.testing.assert_close(out[0, queries, head].double(), want, rtol=0, atol=2e-5)


SMALL = (4, 8, 12), (2, 2, 2), [(1, 3, 1), (2, 1, 3), (1, 3, 1)]
PATTERN, LENGTH = sliding_tiles(*SMALL, text=13), 397


def too_large_for_the_plain_order():
    with mock.patch("blocksparse._checks.MAX_BLOCKS", 1400):
        layout = reordered(PATTERN, LENGTH, block_size=8)
        assert layout._plain.if_it_fits() is None
    return layout


def test_a_whole_call_does_not_build_it():
    layout = reordered(PATTERN, LENGTH, block_size=8)
    check_rows(layout, np.arange(LENGTH), LENGTH, *SMALL)
    assert "passes=1" in repr(layout) and layout in {copy.copy(layout)}
    assert layout._plain._structure is None
    assert layout == PATTERN.layout(LENGTH, block_size=8)
    assert layout._plain._structure is not None


def test_a_function_is_asked_at_once():
    hidden = [5]
    layout = reordered(
        P.strided(16) & P.from_function(lambda i, j: j != hidden[0]), 512, block_size=16
    )
    hidden[0] = 6
    assert layout._passes and layout.to_mask()[0, [5, 6], [5, 6]].tolist() == [False, True]


def test_a_suffix_is_stored_in_version_3(tmp_path):
    reordered(PATTERN, LENGTH, block_size=8).save(tmp_path / "file")
    assert arrays_in(tmp_path / "file")["blocksparse_layout_version"] == 3
    assert bs.Layout.load(tmp_path / "file") == PATTERN.layout(LENGTH, block_size=8)


@pytest.mark.parametrize("length", [LENGTH, LENGTH - 9, 100])
def test_a_layout_without_one_is_stored_and_used(length):
    made = too_large_for_the_plain_order()
    assert again(made) == made != PATTERN.layout(LENGTH, block_size=8)
    for layout in (made, again(made), bs.Layout.load(KEPT)):
        check_rows(layout, np.arange(length), length, *SMALL)


def test_what_needs_it_says_so(capsys):
    layout, x = bs.Layout.load(KEPT), torch.ones(1, 8, 3, 8)
    for use in (layout.to_mask, layout.plot, lambda: bs.attention(x, x, x, layout, q_offset=1)):
        with pytest.raises(ValueError, match="too many live blocks in the plain order"):
            use()
    assert str(layout) == repr(layout)
    main(["show", str(KEPT)])
    assert "the plain order has too many" in capsys.readouterr().out


def test_a_pattern_that_fits_no_order_is_refused():
    refusal = pytest.raises(ValueError, match="at most 100 live blocks")
    with mock.patch("blocksparse._checks.MAX_BLOCKS", 100), refusal:
        reordered(PATTERN, LENGTH, block_size=8)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("pass_0_q_order", lambda x: np.where(x == 7, 8, x), "every query exactly once"),
        ("pass_0_mask_ids", lambda x: x * 0, "hide its spare slots"),
        ("pass_0_k_order", lambda x: np.roll(x, 8), "spare slots|checksum"),
        ("shape", lambda x: np.add(x, [0, 1, 0]), "every query exactly once"),
        ("blocksparse_layout_version", lambda x: x - 1, "no array named row_starts"),
    ],
)
def test_damage_is_named(tmp_path, name, change, message):
    arrays = arrays_in(KEPT)
    np.savez(tmp_path / "file.npz", **arrays | {name: change(arrays[name])})
    with pytest.raises(ValueError, match=message):
        bs.Layout.load(tmp_path / "file.npz")


@pytest.mark.slow
def test_hunyuan_video(tmp_path):
    """As many heads have each window as in a layer of FastVideo's published strategy."""
    windows = [(5, 3, 3)] * 16 + [(1, 6, 10)] * 4 + [(5, 1, 10)] * 2 + [(3, 3, 5), (5, 6, 1)]
    sizes, length = ((30, 48, 80), (6, 8, 8), windows), 115_456
    sliding_tiles(*sizes, text=256).layout(length, reorder=True).save(tmp_path / "file")
    layout = bs.Layout.load(tmp_path / "file")
    assert len(layout._passes) == 1 and layout._plain.if_it_fits() is None
    assert layout.num_computed == layout.num_visible
    check_rows(layout, np.arange(0, 8000, 199), 8000, *sizes)
