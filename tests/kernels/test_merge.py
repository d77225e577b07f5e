"""The ops that join two results, or one with a sink."""

import numpy as np
import pytest

from tools.cases.inputs import normal
from tools.cases.merge import ATTRIBUTES, MERGE_CASES


def parts():
    arrays = normal(0, (1, 3, 2, 8), (1, 3, 2, 8), (1, 3, 2), (1, 3, 2))
    return dict(zip(["out_a", "out_b", "lse_a", "lse_b"], arrays, strict=True))


def test_results_and_gradients(run):
    for case in MERGE_CASES:
        case.check(run)


@pytest.mark.parametrize("other", [0, -np.inf])
@pytest.mark.parametrize(("bad", "good"), [("lse_a", "lse_b"), ("lse_b", "lse_a")])
def test_an_lse_of_nan_spoils_its_own_row_alone(run, bad, good, other):
    inputs = parts()
    inputs[bad][0, 1, 0], inputs[good][0, 1, 0] = np.nan, other
    out, lse = run("BlocksparseMerge", inputs, ATTRIBUTES)
    assert np.argwhere(np.isnan(lse)).tolist() == [[0, 1, 0]]
    assert (np.isnan(out) == np.isnan(lse)[..., None]).all()


@pytest.mark.parametrize("name", ["out_b", "lse_a", "lse_b"])
def test_parts_of_other_shapes_are_refused(cpu, name):
    inputs = parts()
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        cpu("BlocksparseMerge", inputs | {name: inputs[name][:, 1:]}, ATTRIBUTES)
