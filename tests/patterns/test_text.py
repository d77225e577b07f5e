import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blocksparse import patterns as P

TEXT = "~(causal() | sinks(4)) & per_head(fixed(8, 2, offset=-1), neighborhood((4, 5), (3, 3)))"


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (TEXT, TEXT),
        (" CAUSAL&\n( Window (right=0 , LEFT=1_000,) )", "causal() & window(1000, 0)"),
        ("full | full & ~ ~full", "full() | full() & ~~full()"),
        ("bigbird(64, 5)", "bigbird(window=5)"),
        ("neighborhood([9], 3)", "neighborhood((9,), (3,))"),
        ("(" * 100 + "full" + ")" * 100, "full()"),
    ],
)
def test_spellings(text, canonical):
    assert str(P.parse(text)) == canonical
    assert pickle.loads(pickle.dumps(P.parse(text))) == P.parse(canonical)


def test_the_largest_texts_work():
    deep = "full & (sinks(1) | " * 100 + "causal" + ")" * 100
    for text in (deep, "|".join(["causal"] * 1400)):
        assert P.parse(text).layout(16, block_size=8) == P.causal().layout(16, block_size=8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the name of a pattern at character 1 .* got the end"),
        ("Windoe(1, 2)", "nearest is 'window'"),
        ("window(3)", r"window\(left, right\): missing .*right"),
        ("window(1, 2.5)", "a whole number at character 11 .* got '2.5'"),
        ("window(left=1, left=2)", "another keyword"),
        ("sinks((1, 2))", "n must be a whole number"),
        ("causal full", "& or |"),
        ("(causal", r"\)"),
        ("~" * 101 + "full", "100 levels"),
        ("per_head(" * 101 + "full" + ")" * 101, "100 levels"),
        ("full" + " " * 10_000, "10,000 characters"),
        (str(P.from_function(lambda i, j: i == j)), "has no text"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        P.parse(text)


@settings(max_examples=1500)
@given(
    st.integers(0, len(TEXT)), st.integers(0, 9), st.text("()[],=&|~-_.9e ", max_size=4) | st.text()
)
def test_damaged_text_is_read_or_refused(start, length, inserted):
    try:
        pattern = P.parse(TEXT[:start] + inserted + TEXT[start + length :])
    except ValueError:
        return
    assert P.parse(str(pattern)) == pattern
