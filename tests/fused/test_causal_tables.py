"""`causal` beside a layout that has no later keys takes that layout's own tables."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse._fused import tables
from tests.fused import learned
from tests.fused.learned import LENGTH
from tools.cases.oracle import assert_close
from tools.cases.reordering import reordered


@pytest.mark.parametrize("lay_out", [bs.patterns.Pattern.layout, reordered])
@pytest.mark.parametrize("reach", [0, 1])
def test_only_later_keys_need_other_tables(lay_out, reach):
    pattern = bs.patterns.parse(f"window(3, {reach}) | (causal & strided(8))")
    layout, floats = lay_out(pattern, LENGTH, block_size=8), learned.problem(bias=None)
    got = learned.in_torch(lambda x: learned.attend(x, layout, causal=True), floats)
    assert_close(got, learned.expected(floats, np.tril(layout.to_mask())))
    assert tables.has_later_keys(layout) == (reach > 0)
    assert any("causal_inputs" in x._derived for x in (layout, *layout._passes)) == (reach > 0)


def test_one_graph_with_both_kinds():
    torch = pytest.importorskip("torch")
    layouts = [bs.patterns.window(3, reach).layout(16, block_size=8) for reach in (0, 3)]

    def attend(x):
        return [bs.attention(x, x, x, layout, causal=True) for layout in layouts]

    x = torch.randn(1, 16, 2, 8)
    for got in torch.compile(attend, fullgraph=True, backend="eager")(x):
        assert torch.equal(got, bs.attention(x, x, x, layouts[0]))
