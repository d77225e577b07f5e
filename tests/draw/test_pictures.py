import base64
import io
import itertools
import pickle
import re
import tracemalloc
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import ml_dtypes
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._draw import overview, shading
from blocksparse._draw.selection import plot_selection, shown_offset, structure_of
from docs import gallery
from tools.cases.reordering import free_passes
from tools.harness.processes import ROOT, python

plt.switch_backend("agg")
FOUR_HEADS = P.per_head(P.causal(), P.sinks(1), P.strided(16), P.window(99, 0))
TWO_PASSES = P.causal() & (P.strided(32) | P.window(32, 0))


@pytest.fixture(autouse=True)
def reorder_short_layouts_too():
    with free_passes():
        yield


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def rendered(ax):
    """The figure's own pixels within a panel, from 0 to 1."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[..., :3] / 255
    left, bottom, right, top = np.rint(ax.bbox.extents).astype(int)
    return pixels[len(pixels) - top : len(pixels) - bottom, left:right]


def saved(figure, format):
    figure.savefig(file := io.BytesIO(), format=format)
    return file.getvalue()


TITLES = {
    "cost $5 vs $10": "cost $5 vs $10",
    r"run_$1_$2 \$ $\nothing$": r"run_$1_$2 \$ $\nothing$",
    "a\x00b\x1b[2J\ud800\uffff <&\xa0é": r"a\x00b\x1b[2J\ud800\uffff" + " <&\xa0é",
}


@pytest.mark.parametrize("parse_math", [True, False])
@pytest.mark.parametrize("place", ["alone", "figure", "divided", "filled", "selection"])
def test_a_title_stays_text(place, parse_math):
    one, two = P.causal().layout(64), P.per_head(P.causal(), P.sinks(1)).layout(64)
    plot = {
        "alone": one.plot,
        "figure": two.plot,
        "divided": lambda title: two.plot(plt.subplots()[1], title=title),
        "filled": lambda title: two.plot(plt.subplots(1, 2)[1], title=title),
        "selection": bs.Selection(np.zeros((1, 2, 1, 1), int), 8).plot,
    }[place]
    with plt.rc_context({"svg.fonttype": "none", "text.parse_math": parse_math}):
        svg = ElementTree.fromstring(saved(plot(title="\n".join(TITLES)), "svg"))
    assert set(TITLES.values()) <= {text.text for text in svg.iterfind(".//{*}text")}


def headings(axes):
    return [ax.get_title().split("\n")[0] for ax in axes]


def assert_shows_first_key_and_diagonal(pixels):
    ink = 1 - pixels.min(axis=2)
    rows, columns = np.indices(ink.shape)
    across = abs(columns - (rows + 0.5) * ink.shape[1] / len(ink))
    for line in (columns < 6, across < 6):
        assert (ink * line).max(axis=1)[4:-4].min() > 0.5
    assert ink[(columns > len(ink) / 8) & (across > len(ink) / 8)].max() == 0


def test_one_panel_for_each_distinct_head():
    layout = P.per_head(P.causal(), P.full(), P.causal()).layout(20, 30, 8)
    axes = layout.plot().axes
    assert headings(axes) == ["heads 0, 2", "head 1"]
    assert (axes[0].get_xlim(), axes[0].get_ylim()) == ((0, 30), (20, 0))
    pixels = rendered(axes[0])
    colours = "white", shading.FULL_COLOUR, shading.PARTIAL_COLOUR, shading.HIDDEN_COLOUR
    for at, colour in zip([(0, 9), (9, 0), (1, 0), (0, 1)], colours, strict=True):
        row, column = (np.add(at, 0.5) * len(pixels) / 20).astype(int)
        np.testing.assert_allclose(pixels[row, column], to_rgb(colour))

    figure, ax = plt.subplots()
    assert layout.plot(ax) is figure and len(ax.child_axes) == 2


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("spans", [(1, 1), (4, 128), (64, 2), (192, 192), (32, 16)])
def test_shares_are_those_of_the_mask(size, spans):
    mask = np.random.default_rng(0).random((2, 500, 430)) < 0.3
    mask[1, 300:, 100:], mask[1, :280, 200:] = True, False
    layout = bs.Layout.from_mask(mask, size)
    blocks = layout.to_blocks()[1].repeat(size, 0).repeat(size, 1)[:500, :430]
    rows, columns = (
        overview.Cells(384 * (spans[0] < 99), 500, spans[0]),
        overview.Cells(0, 430, spans[1]),
    )
    found = overview.shares(layout._structure, 1, rows, columns)
    for got, dense in ((found.live, blocks), (found.visible, mask[1])):
        sums = np.add.reduceat(dense.astype(int), rows.edges[:-1], 0)
        sums = np.add.reduceat(sums, columns.edges[:-1], 1)
        np.testing.assert_allclose(
            got, sums / np.outer(np.diff(rows.edges), np.diff(columns.edges))
        )
    for query in (0, 299, 499):
        np.testing.assert_array_equal(overview.seen_by(layout._structure, 1, query), mask[1, query])


@pytest.mark.parametrize(
    ("length", "style", "inches", "dpi"),
    [
        (1024, "blocks", 3, 100),
        (1024, "mask", 1.5, 72),
        (300, "blocks", 3, 100),
        (50_001, "mask", 2, 300),
        (2**20, "blocks", 2.1, 111),
    ],
)
def test_thin_features_show(length, style, inches, dpi):
    ax = plt.subplots(figsize=(inches, inches), dpi=dpi)[1]
    (P.window(0, 0) | P.sinks(1)).layout(length, block_size=16).plot(ax, style=style)
    assert_shows_first_key_and_diagonal(rendered(ax))


def test_a_long_layout_takes_little_memory_and_can_be_zoomed():
    ax = plt.subplots(figsize=(3, 3))[1]
    P.window(0, 0).layout(2**22).plot(ax, style="mask")
    tracemalloc.start()
    rendered(ax)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    ax.set(xlim=(3_000_001, 3_000_011), ylim=(3_000_011, 3_000_001))
    pixels = rendered(ax)
    middles = (np.arange(0.5, 10) * len(pixels) / 10).astype(int)
    np.testing.assert_array_equal(pixels[np.ix_(middles, middles)][..., 0] < 0.5, np.eye(10))


def test_a_thin_gap_and_a_single_position_show():
    ax = plt.subplots(figsize=(3, 3))[1]
    (~P.window(0, 0)).layout(8192).plot(ax, style="mask")
    inside = rendered(ax)[8:-8, 4:-4, 0]
    assert (np.ptp(inside, axis=1) > 0.15).all()
    ax.clear()
    (P.window(0, 0) & P.sinks(1)).layout(10**6).plot(ax, style="mask")
    assert rendered(ax)[:4, :4].min() < 0.6


@pytest.mark.parametrize("stride", [2, 7, 8, 9, 13, 16, 32])
def test_a_stride_is_even_or_diagonal_lines(stride):
    ax = plt.subplots(figsize=(3, 3))[1]
    P.strided(stride).layout(1024).plot(ax, style="mask")
    side = len(rendered(ax))
    ink = 1 - rendered(ax)[20:-20, 20:-20, 0]
    assert ink.mean() > 0.15
    assert abs(ink[1:, 1:] - ink[:-1, :-1]).max() < 0.05
    # No wave is longer than the stride's own, and none is a checkerboard.
    waves = abs(np.fft.rfft((ink[0] - ink[0].mean()) * np.hanning(len(ink)))) * 4 / len(ink)
    frequencies = np.fft.rfftfreq(len(ink))
    assert waves[(frequencies < 0.8 * 1024 / side / stride) | (frequencies > 0.48)].max() < 0.1


def test_vector_files_keep_thin_features_and_embed_truetype():
    figure = (P.window(0, 0) | P.sinks(1)).layout(2**16).plot(title="thin")
    (data,) = re.findall(rb'base64,\s*([^"]+)"', saved(figure, "svg"))
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")) / 255
    assert 200 < len(image) < 96 * figure.get_figwidth()
    assert_shows_first_key_and_diagonal(image if image[20, 20].min() < 1 else image[::-1])
    pdf = saved(figure, "pdf")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and plt.rcParams["pdf.fonttype"] == 3
    assert abs(int(re.findall(rb"/Height (\d+)", pdf)[0]) - len(image) * 200 / 96) < 20


def in_own_figure(layout, **options):
    figure = layout.plot(**options)
    assert figure.get_figwidth() == 6.75
    return figure


def in_one_axes(layout, **options):
    return layout.plot(plt.subplots(figsize=(6.75, 2.4))[1], **options)


def in_four_axes(layout, **options):
    return layout.plot(plt.subplots(1, 4, figsize=(6.75, 2.4))[1], **options)


@pytest.mark.parametrize(
    ("draw", "pattern", "length"),
    [
        (in_own_figure, FOUR_HEADS, 1024),
        (in_one_axes, FOUR_HEADS, 1024),
        (in_four_axes, FOUR_HEADS, 1024),
        (in_own_figure, P.per_head(*[P.window(n, 0) for n in range(7)] * 5), 100),
        (in_own_figure, P.per_head(TWO_PASSES, P.causal()), 1024),
        (in_one_axes, TWO_PASSES, 1024),
        (in_own_figure, P.neighborhood((8, 12, 20), 3), 1920),
    ],
)
def test_nothing_collides_at_the_width_of_a_page(draw, pattern, length):
    layout = pattern.layout(length, block_size=16, reorder=pattern is not FOUR_HEADS)
    figure = draw(layout, title="A title")
    figure.canvas.draw()
    axes = [one for ax in figure.axes for one in (ax, *ax.child_axes)]
    panels = [ax for ax in axes if ax.images]
    texts = [*figure.texts, *(ax.title for ax in axes)]
    for axis in (axis for ax in panels for axis in (ax.xaxis, ax.yaxis)):
        texts += [axis.label, *axis.get_ticklabels()]
    assert any("A title" in text.get_text() for text in texts)
    things = [*panels, *figure.legends, *(text for text in texts if text.get_text())]
    boxes = [(thing, thing.get_window_extent()) for thing in things]
    for (first, a), (second, b) in itertools.combinations(boxes, 2):
        assert not a.overlaps(b), (first, second)
    for thing, box in boxes:
        assert figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1), thing


def test_the_legend_names_each_colour_once():
    figure = P.neighborhood((8, 8), 3).layout(64, block_size=8).plot()
    colours = {x.get_label(): x.get_facecolor()[:3] for x in figure.legends[0].legend_handles}
    assert len(set(colours.values())) == 5 and colours["skipped"] == to_rgb("white")
    view = rendered(figure.axes[1])
    middle = view[int(len(view) * 3.5 / 8), int(len(view) * 3.5 / 8)]
    np.testing.assert_allclose(middle, colours["keys of the circled query"])
    assert len(P.causal().layout(64).plot().legends[0].legend_handles) == 4


def test_the_mask_style_has_one_colour():
    figure = TWO_PASSES.layout(128, block_size=16, reorder=True).plot(style="mask", title="mine")
    (ax,) = figure.axes
    assert not figure.legends and ax.get_title() == "mine"
    ax.figure.set_dpi(200)
    rendered(ax)
    image = ax.images[0].get_array()
    assert len(np.unique(image.reshape(-1, 3), axis=0)) == 2
    np.testing.assert_array_equal(image[..., 0] < 255, TWO_PASSES.layout(128).to_mask()[0])
    assert pickle.loads(pickle.dumps(figure)).axes[0].get_title() == "mine"


def test_a_reordered_layout_before_and_after():
    layout = P.per_head(TWO_PASSES, P.causal()).layout(1024, block_size=16, reorder=True)
    axes = layout.plot().axes
    after = [f"head 0, after: pass {n}" for n in (1, 2)]
    assert headings(axes) == ["head 0, before", *after, "head 1"]
    two = plt.subplots(1, 2)[1]
    layout.plot(two)
    assert headings(two) == ["head 0, before", "head 1"]


@pytest.mark.parametrize("shape", [(40,), (9, 14), (5, 6, 8)])
def test_what_one_query_sees_of_a_grid(shape):
    pattern = P.neighborhood(shape, 3, dilation=2, prefix=2) | P.global_tokens(1)
    layout = pattern.layout(2 + np.prod(shape), block_size=8)
    middle = tuple(n // 2 for n in shape)
    seen = layout.to_mask()[0, 2:, 2:].reshape(shape * 2)[middle]
    planes = [seen[middle[0]], seen[:, middle[1]]] if len(shape) == 3 else [np.atleast_2d(seen)]
    for ax, plane in zip(layout.plot().axes[1:], planes, strict=True):
        rendered(ax)
        np.testing.assert_array_equal(ax.images[0].get_array()[..., 0] < 255, plane)
        assert f"sees {seen.sum() + 1} keys, 1 in the prefix" in ax.get_title()
    ax = plt.subplots()[1]
    layout.plot(ax)
    assert ax.images and not ax.child_axes


@pytest.mark.parametrize("lengths", [(1, 1), (1, 10**5), (10**5, 3), (100, 30)])
def test_any_shape_is_drawn(lengths):
    assert rendered(P.full().layout(*lengths).plot().axes[0]).min() < 0.2


@pytest.mark.parametrize("length", [2, 30, 70])
def test_a_layout_may_be_shorter_than_its_grid(length):
    assert P.neighborhood((9, 9), 3, prefix=3).layout(length).plot().axes


def test_bad_arguments():
    layout = P.causal().layout(8)
    with pytest.raises(ValueError, match="style must be 'blocks' or 'mask', got 'masks'"):
        layout.plot(style="masks")
    with pytest.raises(TypeError, match="title must be a string"):
        layout.plot(title=3)
    with pytest.raises(TypeError, match="ax must be a Matplotlib Axes"):
        layout.plot("mask")
    assert not plt.get_fignums()
    with pytest.raises(ValueError, match="ax must be one Axes"):
        layout.plot(plt.subplots(2)[1])


@pytest.mark.parametrize("length", [30, 5000])
def test_attention_weights(length):
    bst = bs.BlocksparseTransformer(P.window(3, 0).layout(length, block_size=8), heads=2)
    weights = np.zeros((2, 2, bst.blocks, 8, 8), ml_dtypes.bfloat16)
    weights[1, 1, 1, 2, 7] = 0.5  # query 10 and key 7
    ax = bs.plot_attention(bst, weights, batch=1).axes[1]
    assert (abs(rendered(ax) - plt.get_cmap("viridis")(1.0)[:3]).max(axis=2) < 0.01).any()
    image = ax.images[0].get_array()
    assert image[(10, 7) if length == 30 else (0, 0)] == image.sum() == 0.5
    assert image.mask[0, -1]
    with pytest.raises(ValueError, match="weights must be packed"):
        bs.plot_attention(bst, weights[0])


def test_hidden_positions_differ_from_zero_weights_whether_packed_or_dense():
    layout = P.per_head(P.causal(), P.window(3, 0)).layout(30, block_size=8)
    bst, mask = bs.BlocksparseTransformer(layout), layout.to_mask()
    dense = np.random.default_rng(0).integers(0, 3, (1, 2, 30, 30)).astype(np.float32)
    blocks = np.pad(dense[0], [(0, 0), (0, 2), (0, 2)]).reshape(2, 4, 8, 4, 8)
    packed = np.stack([x[at[:, 0], :, at[:, 1]] for x, at in zip(blocks, bst.nt_lut, strict=True)])
    for given, weights in [(bst, packed[None]), (bst, dense), (layout, dense), (None, dense)]:
        for head, ax in enumerate(bs.plot_attention(given, weights).axes[:2]):
            rendered(ax)
            image, visible = ax.images[0].get_array(), mask[head] | (given is None)
            np.testing.assert_array_equal(image.filled(-1), np.where(visible, dense[0, head], -1))
    with pytest.raises(ValueError, match=r"or dense, of shape \[batch, 2, 30, 30\]"):
        bs.plot_attention(layout, dense[:, :1])


def test_the_text_picture():
    assert str(P.causal().layout(24, block_size=8)).splitlines()[:3] == ["▒▒· ·", "██▒▒·", "████▒▒"]
    code = "import blocksparse as bs; print(bs.Layout([[1, 0]]))"
    assert python(code, PYTHONIOENCODING="ascii").stdout.startswith("##.\n")


def test_the_text_picture_keeps_thin_features(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "18")
    assert all(line.startswith("░░·") for line in str(P.sinks(1).layout(2**20)).splitlines()[:8])
    assert str((~P.window(0, 0)).layout(8192)).splitlines()[1] == "██▒▒" + "██" * 6
    assert str(TWO_PASSES.layout(512)).splitlines()[3].startswith("░░░░▒▒▒▒·")


@pytest.mark.parametrize("columns", [30, 80, 200])
def test_the_text_picture_fits_the_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("LINES", "50")
    lines = str(P.per_head(P.causal(), P.window(9, 9), P.sinks(1)).layout(10**5)).splitlines()
    assert max(map(len, lines)) <= columns and len(lines) <= 50


@pytest.mark.parametrize("per_query", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("size", "q_offset"), [(8, 0), (64, 0), (8, 13), (8, -5)])
def test_a_selection_shows_what_each_query_sees(size, q_offset, causal, per_query):
    q_len = 3 * size - 3 * per_query
    ids = np.random.default_rng(0).integers(-2, 5, (q_len if per_query else 3, 4))
    ids[0, :2] = 4, 2**40
    i, j = np.ogrid[: q_offset + q_len, : q_offset + q_len if causal else 5 * size]
    row = (i - q_offset).clip(0) // (1 if per_query else size)
    expected = (ids[row] == j[..., None] // size).any(-1) & (i >= q_offset)
    structure = structure_of(ids, size, causal, per_query, q_offset)
    seen = [overview.seen_by(structure, 0, query) for query in range(structure.grid.q_len)]
    np.testing.assert_array_equal(seen, expected & ((j <= i) | (not causal)))


def test_causal_ids_show_their_offset():
    own = (997 + np.arange(9)[:, None]) // 8
    ids = np.hstack([0 * own, own, 0 * own - 1])
    assert shown_offset(ids, 8, True) == 997
    assert shown_offset(np.array([[0, 6], [2, 7], [3, 7]]), 8, False) == 48
    assert shown_offset(np.array([[0], [9], [0]]), 8, True) == 0
    assert shown_offset(np.array([[-1], [0], [1]]), 8, False) == 0
    inferred, told = (plot_selection(ids, 8, True, True, q_offset=n) for n in (None, 997))
    np.testing.assert_array_equal(rendered(inferred.axes[0]), rendered(told.axes[0]))
    assert max(told.axes[0].get_ylim()) > 1000


def test_the_choice_of_one_query_in_a_long_selection_stays_visible():
    length = 2**17
    ids = np.stack([np.zeros(length, np.int32), np.arange(length, dtype=np.int32) // 64], 1)
    tracemalloc.start()
    figure = plot_selection(ids, 64, True, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * length
    assert_shows_first_key_and_diagonal(rendered(figure.axes[0]))
    ids[3 * length // 4, 0] = length // 4 // 64
    ink = 1 - rendered(plot_selection(ids, 64, True, True).axes[0]).min(axis=2)
    row, column = np.multiply(ink.shape, (0.75, 0.25)).astype(int)
    assert ink[row - 3 : row + 4, column - 3 : column + 4].max() > 0.5


def test_a_selection_is_drawn_in_the_given_axes_even_if_it_has_no_ids():
    figure, ax = plt.subplots()
    assert plot_selection(np.zeros((2, 0), np.int8), 8, False, False, ax, title="none") is figure
    assert ax.get_title() == "none" and rendered(ax).min() == 1
    with pytest.raises(TypeError, match="ax must be"):
        plot_selection(np.zeros((2, 1), int), 8, False, False, figure)
    with pytest.raises(ValueError, match="no rows"):
        plot_selection(np.zeros((0, 1), int), 8, False, False)


@pytest.mark.slow
def test_the_gallery_script_draws_every_picture(tmp_path):
    gallery.main(tmp_path)
    shown = re.findall(r"pictures/(\w+.png)", (ROOT / "docs/patterns.md").read_text())
    assert sorted(path.name for path in tmp_path.glob("pictures/*")) == sorted(
        [*shown, "selection.png"]
    )
