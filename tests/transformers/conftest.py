import pytest

masking_utils = pytest.importorskip("transformers.masking_utils")
_EAGER_MASK = masking_utils.eager_mask


@pytest.fixture(autouse=True)
def eager_in_float64(monkeypatch):
    """Its softmax is in float32, where float64's least value would make padding NaN."""

    def mask(**arguments):
        made = _EAGER_MASK(**arguments)
        return None if made is None else made.clamp(min=-1e30)

    monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "eager", mask)
