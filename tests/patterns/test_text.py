import pickle
import warnings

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
        ("neighborhood(9, 3, border=clip, dilation=[1], prefix=0)", "neighborhood((9,), (3,))"),
        (
            'neighborhood((8, 9), 4, prefix=1, stride=(2, 2), dilation=(1, 2), border="Shift")',
            "neighborhood((8, 9), (4, 4), border='shift', dilation=(1, 2), stride=2, prefix=1)",
        ),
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
        ("neighborhood(9, 3, border=1)", "a word such as 'shift'"),
        ("neighborhood(9, 3, border='shift)", "a word such as 'shift'"),
        ("neighborhood(9, 3, border=wrap)", "'clip' or 'shift', got 'wrap'"),
        ("causal full", "& or |"),
        ("not causal", "write ~ for 'not'"),
        ("full & !causal", "write ~ for '!'"),
        ("causal AND sinks(1)", "write & for 'and'"),
        ("(causal or sinks(1))", r"write \| for 'or'"),
        ("window(4,096)", "write 4096 for one, or 4, 96 for several"),
        ("window(128,000)", "128000"),
        ("fixed(1,024,32)", "1024"),
        ("neighborhood((1,048,576), 3)", "1048576"),
        ("window(left=16,384, right=0)", "16384"),
        ("sinks(8,192)", "too many.*8192"),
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


@pytest.mark.parametrize(
    ("text", "left", "right"),
    [("16,384", 16, 384), ("8,191", 8, 191), ("2,500", 2, 500), ("4, 096", 4, 96)],
)
def test_a_comma_that_may_group_digits_gets_a_warning(text, left, right):
    with pytest.warns(UserWarning, match=f"write {1000 * left + right} for one"):
        assert P.parse(f"window({text})") == P.window(left, right)


@pytest.mark.parametrize("text", ["16, 384", "128,128", "512,512", "64,128", "255,0", "007,1"])
def test_plain_commas_get_none(text):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert P.parse(f"window({text})") == P.window(*map(int, text.split(",")))


def test_a_functions_name_is_escaped():
    def f(i, j):
        return i == j

    f.__name__ = "a\x1b[2J"
    assert str(P.from_function(f)) == r"from_function(<a\x1b[2J>)"


def test_the_class_is_public():
    assert isinstance(P.parse("full"), P.Pattern) and "Pattern" in P.__all__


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


def test_a_leading_zero_that_makes_no_round_number_gets_only_a_warning():
    with pytest.warns(UserWarning, match="512, 8 for several"):
        assert P.parse("fixed(512,008)") == P.fixed(512, 8)
