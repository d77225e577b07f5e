from dataclasses import replace

from hypothesis import strategies as st

from tools.cases.attention import AttentionCase
from tools.cases.biases import BROADCASTS, Biases
from tools.cases.chain import ChainCase
from tools.cases.inputs import BLOCK_SIZES, TYPES
from tools.cases.masks import Mask
from tools.cases.placements import Packed, Paged, Shifted
from tools.cases.selection import ID_KINDS, DenseCase, SelectionCase
from tools.cases.strides import ORDERS

head_sizes = st.integers(1, 80) | st.sampled_from([64, 96, 128, 256])
few = st.integers(1, 8)  # queries, as in decoding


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


@st.composite
def attention_cases(draw):
    lengths = st.integers(0, 200) | st.sampled_from([1, 2, 64, 128])
    spare = st.just(0) | st.integers(0, 150)
    return AttentionCase(
        block_size=draw(st.sampled_from(BLOCK_SIZES)),
        q_len=draw(lengths),
        k_len=draw(lengths),
        d=draw(head_sizes),
        dv=draw(head_sizes),
        dtype=draw(st.sampled_from(TYPES)),
        batch=draw(st.sampled_from([1, 2, 1, 2, 0])),
        kv_heads=draw(st.integers(1, 2)),
        group=draw(st.integers(1, 3)),
        shared=draw(st.booleans()),
        density=draw(st.sampled_from([0.6, 1.0, 0.2, 0.6, 0.0])),
        spare_queries=draw(spare),
        spare_keys=draw(spare),
        q_offset=draw(st.sampled_from([None, "one", "each"])),
        scale=draw(st.sampled_from([None, 1.0, -0.7, 0.0])),
        key_mask=draw(st.booleans()),
        segments=draw(st.booleans()),
        softcap=draw(st.sampled_from([0.0, 2.0, 0.0, 1e4])),
        alibi=draw(st.booleans()),
        dropout=draw(st.sampled_from([0.0, 0.25])),
        seed=draw(st.integers(0, 2**16)),
        memory=draw(st.sampled_from([None, "mixed", None, *ORDERS])),
    )


def _tuples(elements, count):
    return st.tuples(*[elements] * count)


@st.composite
def shifted_cases(draw):
    case = draw(attention_cases())
    case = replace(case, q_len=draw(st.just(case.q_len) | few))

    def offsets(length):
        some = st.integers(-length - 2, 100) | st.sampled_from([0, -64, 64, -length, -(2**63)])
        return _tuples(some, draw(st.sampled_from([case.batch, 1])))

    q_offset = draw(offsets(case.q_len))
    k_offset = draw(offsets(case.k_len) | st.just(q_offset))
    return replace(case, placement=Shifted(q_offset, k_offset))


@st.composite
def packed_cases(draw):
    count = draw(st.sampled_from([3, 2, 5, 1, 0]))
    lengths = _tuples(st.integers(0, 100) | st.sampled_from([0, 1, 16, 64]), count)
    placement = Packed(
        q_lengths=draw(lengths | _tuples(few, count)),
        k_lengths=draw(st.none() | lengths),
        padding=draw(_tuples(st.just(0) | st.integers(0, 70), 2)),
    )
    return replace(draw(attention_cases()), placement=placement)


@st.composite
def paged_cases(draw):
    case = draw(attention_cases())
    placement = Paged(
        k_lengths=draw(_tuples(st.integers(0, 300) | st.sampled_from([64, 128]), case.batch)),
        page_blocks=draw(st.integers(1, 3)),
        missing=draw(st.sampled_from([0.0, 0.3])),
        shared_pages=draw(st.integers(0, 2)),
        spare_entries=draw(st.integers(0, 2)),
    )
    return replace(case, q_len=draw(few | st.just(case.q_len)), placement=placement)


@st.composite
def common_cases(draw):
    """What the GPU's fastest kernels take: 16 bits, aligned heads, and hardly an option."""
    case = draw(attention_cases() | shifted_cases() | packed_cases())
    sizes = st.integers(1, 16).map(lambda n: 8 * n) | st.sampled_from([64, 128])
    case = replace(
        case,
        d=draw(sizes),
        dv=draw(sizes),
        dtype=draw(st.sampled_from(["bfloat16", "float16"])),
        memory=draw(st.sampled_from([None, "heads first"])),
        segments=False,
        softcap=0.0,
        alibi=False,
        dropout=0.0,
    )
    if isinstance(case.placement, Packed) or draw(st.integers(0, 2)):
        return case
    return SelectionCase(**vars(case), causal=draw(st.booleans()), per_query=draw(st.booleans()))


biases = st.builds(
    Biases,
    reach=st.sampled_from([None, 0, 1, 300]) | st.integers(2, 70),
    shared_table=st.booleans(),
    broadcast=st.sampled_from([*BROADCASTS, None, None]),
    narrow=st.booleans(),
    memory=st.sampled_from([None, *ORDERS]),
)


@st.composite
def biased_cases(draw):
    case = draw(attention_cases() | shifted_cases() | packed_cases() | paged_cases())
    return replace(case, d=1 + case.d % 40, dv=1 + case.dv % 40, biases=draw(biases))


@st.composite
def selection_cases(draw):
    case = draw(attention_cases() | shifted_cases() | paged_cases())
    sizes = {"d": 1 + case.d % 40, "dv": 1 + case.dv % 40, "biases": draw(st.none() | biases)}
    return SelectionCase(
        **vars(case) | sizes,
        causal=draw(st.booleans()),
        per_query=draw(st.booleans()),
        count=draw(st.sampled_from([3, 1, 2, 6, 40, 0])),
        id_heads=draw(st.sampled_from(["heads", "kv_heads", "one"])),
        shared_ids=draw(st.booleans()),
        ids=draw(st.sampled_from(ID_KINDS)),
    )


masks = st.builds(
    Mask, broadcast=st.sampled_from(BROADCASTS), memory=st.sampled_from([None, *ORDERS])
)


@st.composite
def dense_cases(draw):
    case = draw(attention_cases() | shifted_cases() | packed_cases() | paged_cases())
    size = draw(st.sampled_from([64, case.block_size]))
    small = {"block_size": size, "d": 1 + case.d % 40, "dv": 1 + case.dv % 40}
    return DenseCase(**vars(case) | small, causal=draw(st.booleans()))


@st.composite
def masked_cases(draw):
    """With a mask, with a bias that hides whole blocks, or with both."""
    layouts = attention_cases() | shifted_cases() | packed_cases()
    case = draw(draw(st.sampled_from([dense_cases(), layouts, selection_cases()])))
    mask, hiding = draw(masks), replace(draw(biases), patchy=True)
    mask, hiding = draw(st.sampled_from([(mask, None), (mask, hiding), (None, hiding)]))
    return replace(case, d=1 + case.d % 40, dv=1 + case.dv % 40, mask=mask, biases=hiding)
