"""What TensorFlow makes of the ops for a GPU, which it can tell without having one."""

import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

import blocksparse as bs
from blocksparse._backends.ops import CHOOSING_OPS, OPS
from tests.backends.tensorflow.helpers import with_gradients
from tests.chain.test_transformer import Problem
from tests.fused import placed, selected
from tests.fused import problem as fused
from tools.cases.inputs import TYPES

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow knows no GPU"
)

XLA_TYPES = {
    **{"float32": "f32", "bfloat16": "bf16", "float16": "f16", "bool": "pred"},
    **{"uint8": "u8", "uint32": "u32", "int64": "s64"},
}


@pytest.fixture(params=[False, True], ids=["exact", "tf32"])
def allow_tf32(request):
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(request.param)
    yield request.param
    tf.config.experimental.enable_tensor_float_32_execution(before)


def row_major(x):
    """As XLA writes a tensor's type."""
    sizes, axes = (",".join(map(str, n)) for n in (x.shape, reversed(range(x.shape.rank))))
    return f"{XLA_TYPES[x.dtype.name]}[{sizes}]" + (f"{{{axes}}}" if axes else "")


def described(operands, results, attributes):
    return tuple(operands), tuple(results), frozenset(attributes.items())


def expected_call(node, allow_tf32):
    operands = OPS[node.type].inputs
    absent = [
        name for name, x in operands.items() if x.optional and node.get_attr(f"{name}_count") == 0
    ]
    attributes = {
        "op": node.type,
        "inputs": " ".join(name for name in operands if name not in absent),
        "allow_tf32": allow_tf32,
    }
    for attribute in node.op_def.attr:
        value = node.get_attr(attribute.name)
        if attribute.name == "dtype":
            attributes["dtype"] = value.name
        elif attribute.type != "type" and not attribute.name.endswith("_count"):
            attributes[attribute.name] = np.float32(value)
    return described(map(row_major, node.inputs), map(row_major, node.outputs), attributes)


def lowered_call(line):
    assert 'custom_call_target="blocksparse"' in line and "API_VERSION_TYPED_FFI" in line
    results = line.partition(" custom-call(")[0]
    operands = re.search(r"operand_layout_constraints=\{(.*?)\}, api_version", line)[1]
    types = (re.findall(r"\w+\[[\d,]*\](?:\{[\d,]+\})?", text) for text in (operands, results))
    config = re.findall(r'(\w+) = (?:"(.*?)"|(\S+) : [if])', line.partition("backend_config=")[2])
    return described(*types, {name: text or np.float32(number) for name, text, number in config})


def lowered_ops(function, arguments, allow_tf32):
    """Checks that each of our nodes becomes one custom call like it, and returns their ops."""
    compiled = tf.function(function, jit_compile=True)
    graph = compiled.get_concrete_function(*arguments).graph
    nodes = [node for node in graph.get_operations() if node.type in OPS]
    text = compiled.experimental_get_compiler_ir(*arguments)(stage="hlo", platform_name="GPU")
    calls = [lowered_call(line) for line in text.splitlines() if " custom-call(" in line]
    assert Counter(calls) == Counter(expected_call(node, allow_tf32) for node in nodes)
    return {node.type for node in nodes}


@pytest.mark.parametrize("dtype", TYPES)
def test_the_chain_and_its_gradients(dtype, allow_tf32):
    problem = Problem(dtype=dtype)

    def sparse(*inputs):
        return problem.sparse(*inputs, autoregress_at_key=30, key_mask=np.ones((2, 61), bool))

    inputs = [*problem.inputs, tf.constant(0.25)]
    ops = lowered_ops(lambda *x: with_gradients(sparse, *x), inputs, allow_tf32)
    assert ops == {op for op in OPS if "Attention" not in op and "Merge" not in op} - {
        *CHOOSING_OPS
    }


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("options", [{"q_offset": 0}, fused.TENSOR_OPTIONS | fused.PLAIN_OPTIONS])
def test_the_fused_op_and_its_gradient(dtype, options, allow_tf32):
    def attend(*inputs):
        return tf.nest.flatten(bs.attention(*inputs, fused.LAYOUT, **options))[0]

    inputs = [tf.cast(x, dtype) for x in fused.ARRAYS[:3]]
    ops = lowered_ops(lambda *x: with_gradients(attend, *x), inputs, allow_tf32)
    assert ops == {"BlocksparseAttention", "BlocksparseAttentionGrad"}


def test_key_offsets_packed_sequences_pages_and_biases(allow_tf32):
    def results(case, *inputs):
        attend = partial(placed.attend, options=case.options)
        return with_gradients(attend, *inputs) if case.has_gradient else attend(*inputs)

    def learning(case, q, k, v):
        def attend(table, bias):
            return placed.attend(q, k, v, case.options | {"relative_bias": table, "bias": bias})

        return with_gradients(attend, q[0, 0, :, :5], k[:1, None, None, :, 0, 0])

    ops = set()
    for case in placed.CASES.values():
        inputs = [*map(tf.constant, case.arrays[:3])]
        for function in (results, learning) if case.has_gradient else (results,):
            ops |= lowered_ops(partial(function, case), inputs, allow_tf32)
    assert ops == {op for op in OPS if "Attention" in op and not re.search("Selected|Dense", op)}


def test_masks_without_a_layout(allow_tf32):
    def results(q, k, v, **places):
        def attend(q, table, bias):
            options = {"relative_bias": table, "bias": bias, "mask": bias > 0, **places}
            return bs.attention(q, k, v, causal=True, **options)

        plain = with_gradients(partial(bs.attention, **places), q, k, v)
        return plain, with_gradients(attend, q, q[0, 0, :, :5], k[:1, None, None, :, 0, 0])

    def in_pages(q, k, v):
        pools = [x[:, :32] for x in (k, v)]
        return bs.attention(q, *pools, page_table=[[0]], k_lengths=[30], q_offset=0)

    ops, inputs = set(), [*map(tf.constant, selected.arrays(1)[:3])]
    for function in results, partial(results, cu_seqlens=[0, 9, 60]), in_pages:
        ops |= lowered_ops(function, inputs, allow_tf32)
    assert ops == {op for op in OPS if "Dense" in op}


def test_merge_and_sinks(allow_tf32):
    def joined(q, lse):
        result = bs.attention(
            q, q, q, fused.LAYOUT, q_offset=0, sink_logits=lse[0, 0], return_lse=True
        )
        return bs.merge([result, (q, lse)])[0]

    q = tf.constant(fused.ARRAYS[0])
    ops = lowered_ops(lambda *x: with_gradients(joined, *x), [q, q[..., 0]], allow_tf32)
    merges = {f"BlocksparseMerge{x}" for x in ("", "LseGrad", "Sink", "SinkLseGrad")}
    assert ops == merges | {"BlocksparseAttention", "BlocksparseAttentionGrad"}


def test_selections(allow_tf32):
    def learning(q, k, v, **places):
        selection = bs.top_blocks(q, k, 8, 3, key_mask=k[..., 0, 0] > 0, **places)

        def attend(table, bias):
            return bs.attention(q, k, v, selection, relative_bias=table, bias=bias, **places)

        return with_gradients(attend, q[0, 0, :, :5], k[:1, None, None, :, 0, 0])

    def in_pack(q, k, v):
        selection = bs.top_blocks(q, k, 8, 3, cu_seqlens=[0, 9, 60])
        return bs.attention(q, k, v, selection, cu_seqlens=[0, 9, 60])

    ops = set()
    for function, arrays in [
        (lambda *x: with_gradients(selected.choose_and_attend, *x), selected.arrays()[:3]),
        (partial(learning, q_offset=1, k_offset=0), selected.arrays()[:3]),
        (lambda *x: with_gradients(in_pack, *x), selected.arrays(1)[:3]),
        (partial(learning, cu_seqlens=[0, 9, 60]), selected.arrays(1)[:3]),
        (selected.attend_in_pages, selected.paged()[0]),
    ]:
        ops |= lowered_ops(function, [*map(tf.constant, arrays)], allow_tf32)
    assert ops == {op for op in OPS if "Selected" in op} | {*CHOOSING_OPS}


@pytest.mark.parametrize("op", OPS)
def test_each_device_has_one_kernel_with_nothing_in_host_memory(op):
    kernels = get_registered_kernels_for_op(op).kernel
    assert sorted(x.device_type for x in kernels) == ["CPU", "GPU", "XLA_CPU_JIT", "XLA_GPU_JIT"]
    assert not any(x.host_memory_arg or x.constraint for x in kernels)
