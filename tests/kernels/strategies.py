from hypothesis import strategies as st

from tests.support.chain_cases import ChainCase
from tests.support.inputs import BLOCK_SIZES, TYPES

head_sizes = st.integers(1, 80) | st.sampled_from([64, 96, 128, 256])


@st.composite
def chain_cases(draw):
    size = draw(st.sampled_from(BLOCK_SIZES))
    lengths = st.integers(1, 200) | st.integers(1, 256 // size).map(lambda n: n * size)
    return ChainCase(
        block_size=size,
        q_len=draw(lengths),
        k_len=draw(lengths),
        d=draw(head_sizes),
        dv=draw(head_sizes),
        dtype=draw(st.sampled_from(TYPES)),
        packed_dtype=draw(st.sampled_from(TYPES)),
        batch=draw(st.sampled_from([1, 2, 1, 0])),
        heads=draw(st.integers(1, 3)),
        shared=draw(st.booleans()),
        density=draw(st.sampled_from([0.6, 1.0, 0.2, 0.0])),
        key_mask=draw(st.booleans()),
        autoregress_at_key=draw(st.none() | st.integers(-1, 210)),
        seed=draw(st.integers(0, 2**16)),
    )
