import argparse

import pytest

from blocksparse._cli import layout_argument


@pytest.mark.parametrize(
    ("words", "length"),
    [
        (["causal"], 1024),
        (["neighborhood((48, 48), 7)"], 2304),
        (["neighborhood((14, 14), 7, prefix=1, suffix=3) | global_tokens(1)"], 200),
        (["neighborhood((48, 48), 7)", "--length", "96"], 96),
    ],
)
def test_the_default_length_is_that_of_the_grid(words, length):
    parser = argparse.ArgumentParser()
    layout_argument.add_to(parser, default_length=1024)
    assert layout_argument.layout_of(parser.parse_args(words), None).shape == (1, length, length)
