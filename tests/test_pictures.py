import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from docs import gallery
from tests.support.processes import ROOT, python

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_one_panel_for_each_distinct_head():
    layout = P.per_head(P.causal(), P.full(), P.causal()).layout(20, 30, 8)
    axes = layout.plot().axes
    assert [ax.get_title().split(":")[0] for ax in axes] == ["heads 0, 2", "head 1"]
    assert (axes[0].get_xlim(), axes[0].get_ylim()) == ((0, 30), (20, 0))
    image = axes[0].images[0].get_array()
    dead, full, partial, hidden = (tuple(image[at]) for at in [(0, 9), (9, 0), (1, 0), (0, 1)])
    assert len({dead, full, partial, hidden}) == 4

    figure, ax = plt.subplots()
    assert layout.plot(ax) is figure and len(ax.child_axes) == 2


def test_a_thin_band_shows_at_a_million_tokens():
    image = (P.window(0, 0) | P.sinks(1)).layout(2**20).plot().axes[0].images[0].get_array()
    drawn = image.min(axis=2) < 0.6
    np.testing.assert_array_equal(drawn, np.eye(256) + (np.arange(256) == 0) > 0)


@pytest.mark.parametrize("length", [30, 5000])
def test_attention_weights(length):
    bst = bs.BlocksparseTransformer(P.window(3, 0).layout(length, block_size=8), heads=2)
    weights = np.zeros((2, 2, bst.blocks, 8, 8), "bfloat16")
    weights[1, 1, 1, 2, 7] = 0.5  # query 10 and key 7
    image = bs.plot_attention(bst, weights, batch=1).axes[1].images[0].get_array()
    assert image[(10, 7) if length == 30 else (0, 0)] == image.sum() == 0.5
    assert image.mask[0, -1]
    with pytest.raises(ValueError, match="weights must be packed"):
        bs.plot_attention(bst, weights[0])


def test_the_text_picture():
    assert str(P.causal().layout(24, block_size=8)).splitlines()[:3] == ["▒▒· ·", "██▒▒·", "████▒▒"]
    code = "import blocksparse as bs; print(bs.Layout([[1, 0]]))"
    assert python(code, PYTHONIOENCODING="ascii").stdout.startswith("##.\n")


@pytest.mark.parametrize("columns", [30, 80, 200])
def test_the_text_picture_fits_the_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("LINES", "50")
    lines = str(P.per_head(P.causal(), P.window(9, 9), P.sinks(1)).layout(10**5)).splitlines()
    assert max(map(len, lines)) <= columns and len(lines) <= 50


def test_the_gallery_script_draws_every_picture(tmp_path):
    gallery.main(tmp_path)
    shown = re.findall(r"pictures/(\w+.png)", (ROOT / "docs/patterns.md").read_text())
    assert sorted(path.name for path in tmp_path.glob("pictures/*")) == sorted(shown)
