"""Pickles of the first release open, and new ones name nothing private."""

import copy
import enum
import functools
import io
import operator
import pickle

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from tools.harness.processes import ROOT, python

TEXT = (
    "per_head(causal() & (window(5, 0) | sinks(2)), "
    "~strided(3) & neighborhood((5, 8), (3, 3)) | random_blocks(1, 8, seed=4))"
)
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def released(name):
    return pickle.loads((ROOT / f"tests/data/{name}_v1.pickle").read_bytes())


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("blocksparse"):
            assert "._" not in f"{module}.{name}"
        return super().find_class(module, name)


def again(value, protocol=None):
    return PublicOnly(io.BytesIO(pickle.dumps(value, protocol))).load()


def test_a_released_pattern():
    pattern = released("pattern")
    assert str(pattern) == TEXT and {pattern, again(pattern)} == {P.parse(TEXT)}
    # The release drew the same random runs for its layout.
    assert pattern.layout(40, block_size=16) == released("layout")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_released_layout(protocol):
    old = released("layout")
    i, j = np.indices((40, 40))
    for layout in (old, again(old, protocol), copy.copy(old), copy.deepcopy(old)):
        assert (layout.shape, layout.block_size, layout) == ((2, 40, 40), 16, old)
        np.testing.assert_array_equal(layout.to_mask()[0], (j <= i) & ((i - j <= 5) | (j < 2)))
        np.testing.assert_equal(
            layout.metadata, {"note": "kept", "raw": b"\0\1", "gates": np.arange(3.0)}
        )


def test_a_released_transformer():
    made = bs.BlocksparseTransformer(np.tri(3), 8, 2, lambda shape, *_: np.ones(shape), "kept")
    made.softmax_dtype = "float32"
    names = [name for name in dir(made) if name[0] != "_" and not callable(getattr(made, name))]
    assert {"layout", "name", "heads", "softmax_dtype", "softmax_mask", "nt_list"} <= set(names)
    for bst in (released("transformer"), again(released("transformer"))):
        for name in names:
            np.testing.assert_equal(getattr(bst, name), getattr(made, name), name)


def test_a_layout_pickles_as_its_file(tmp_path):
    layout = bs.Layout([[1, 1]], 8, lambda shape, _, query, key, block: np.tri(*shape) * key)
    layout.save(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() in pickle.dumps(layout)
    assert again(layout) == layout


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pattern_pickles_as_its_text(protocol):
    assert TEXT.encode() in pickle.dumps(P.parse(TEXT), protocol)
    assert again(P.parse(TEXT), protocol) == P.parse(TEXT)


@pytest.mark.parametrize(
    "pattern",
    [
        P.per_head(P.full(), ~P.from_function(operator.lt) & P.sinks(9) | P.strided(4)),
        functools.reduce(operator.or_, [P.window(n, 10**12) for n in range(500)]),
        P.sinks(enum.IntEnum("Sizes", "SMALL").SMALL),
    ],
    ids=["a function", "too long a text", "an enum"],
)
def test_unusual_patterns(pattern):
    assert again(pattern) == pattern and str(again(pattern)) == str(pattern)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_attention", "attention"), ("_merge", "merge"), ("_compat", "masked_softmax")],
)
def test_a_function_pickled_by_the_first_release(module, name):
    stored = f"cblocksparse.{module}\n{name}\n.".encode()
    python(
        f"import pickle, sys; assert pickle.loads({stored}) is sys.modules['blocksparse'].{name}"
    )
    assert b"blocksparse._" not in pickle.dumps(getattr(bs, name))
