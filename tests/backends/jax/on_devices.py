"""JAX on several devices. test_devices.py runs this in a process that has made them."""

import contextlib
import re

import jax
import jax.export
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from blocksparse import Selection, merge, patterns, top_blocks
from blocksparse.jax import attention
from tests.fused import learned, placed, selected
from tests.sharded.calls import CALLS
from tools.cases import oracle
from tools.cases.attention import kept_by_dropout
from tools.cases.inputs import normal
from tools.cases.oracle import assert_close

if hasattr(jax, "shard_map"):
    shard_map = jax.shard_map
else:
    from jax.experimental.shard_map import shard_map

has_explicit_axes = pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="a newer feature")

# Not in the order of their ids, which must not matter.
DEVICES = np.array(jax.devices("cpu"))[[2, 0, 3, 1]].reshape(2, 2)
MESH = Mesh(DEVICES, ("data", "model"))
BOTH = P("data", None, "model")
LENGTH, SCALE = 24, np.float32(0.4)


def new_layout():
    return patterns.per_head(*(patterns.window(3 + 4 * h, h) for h in range(4))).layout(32, 32, 8)


LAYOUT = new_layout()


class Problem:
    """Every sample and head differs from the others in all that it can."""

    def __init__(self, kv_heads=2, dropout=0.0, batch=4, layout=LAYOUT):
        shapes = [(batch, LENGTH, heads, 8) for heads in (4, kv_heads, kv_heads, 4)]
        self.arrays, self.dropout, self.layout = normal(0, *shapes), dropout, layout
        self.offsets = np.arange(batch, dtype=np.int32)
        self.real = np.arange(LENGTH) % 5 != self.offsets[:, None]
        self.slopes = np.float32([0.3, 0.0, 0.1, -0.1])

    def results(self, q, k, v, d_out):
        options = {"q_offset": self.offsets, "key_mask": self.real, "alibi_slopes": self.slopes}

        def attend(q, k, v, scale):
            return attention(
                q, k, v, self.layout, scale=scale, dropout=self.dropout, seed=7, **options
            )

        out, pull = jax.vjp(attend, q, k, v, SCALE)
        return [out, *pull(d_out)]

    def expected(self):
        i, j = self.offsets[:, None] + np.arange(LENGTH), np.arange(LENGTH)
        visible = self.layout.to_mask()[:, i, :LENGTH].swapaxes(0, 1) & self.real[:, None, None]
        bias = -oracle.float64(self.slopes)[:, None, None] * abs(i[:, None, :, None] - j)
        kept = kept_by_dropout(self.dropout, (7, 0), 4, i, LENGTH) / (1 - self.dropout)
        results = oracle.attention(*self.arrays, visible, SCALE, bias=bias, kept=kept)[:4]
        return [*results, (results[1] * self.arrays[0]).sum() / SCALE]

    def placed(self, spec, mesh=MESH):
        """With fewer key heads than devices, keys and values are not cut by head."""
        return [
            jax.device_put(x, NamedSharding(mesh, spec if x.shape[2] > 1 else P(*spec[:2])))
            for x in self.arrays
        ]


def run(function, *arguments):
    """Its results, the shape of q in each of our custom calls, and whether it moves arrays."""
    compiled = jax.jit(function).lower(*arguments).compile()
    text = compiled.as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="blocksparse"' in line]
    shapes = {re.search(r"f32\[([\d,]+)\]", line)[1] for line in calls}
    moves = bool(re.search("all-gather|all-to-all|collective-permute", text))
    return compiled(*arguments), shapes, moves


@pytest.mark.parametrize(
    ("spec", "kv_heads", "piece"),
    [
        (BOTH, 2, "2,24,2,8"),
        (P("model", None, "data"), 4, "2,24,2,8"),
        (P("model"), 1, "2,24,4,8"),
        (P(None, None, ("model", "data")), 4, "4,24,1,8"),
    ],
)
def test_a_batch_and_heads_stay_sharded(spec, kv_heads, piece):
    problem = Problem(kv_heads)
    arrays = problem.placed(spec)
    got, shapes, moves = run(problem.results, *arrays)
    assert_close(got, problem.expected())
    assert shapes == {piece} and not moves
    assert got[0].sharding.is_equivalent_to(arrays[0].sharding, 4)


@pytest.mark.parametrize(("spec", "piece"), [(BOTH, "2,24,2,8"), (P("model", "data"), "2,12,4,8")])
def test_merge_leaves_a_batch_rows_and_heads_sharded(spec, piece):
    def results(outs, lses, d_out, d_lse):
        merged, pull = jax.vjp(lambda *x: merge(zip(*x, strict=True)), outs, lses)
        return [*merged, *pull((d_out, d_lse))]

    *outs, d_out = normal(0, *[(4, LENGTH, 4, 8)] * 3)
    *lses, d_lse = normal(1, *[(4, LENGTH, 4)] * 3)
    arrays = outs, lses, d_out, d_lse
    got, shapes, moves = run(results, *jax.device_put(arrays, NamedSharding(MESH, spec)))
    assert_close(got, oracle.merge(*arrays))
    assert shapes == {piece} and not moves


@pytest.mark.parametrize(
    ("problem", "spec", "piece"),
    [
        (Problem(kv_heads=1), BOTH, "2,24,4,8"),
        (Problem(), P(None, None, "data", "model"), "4,24,2,8"),
    ],
    ids=["one key head", "head size"],
)
def test_what_cannot_be_cut_is_gathered(problem, spec, piece):
    got, shapes, _ = run(problem.results, *problem.placed(spec))
    assert_close(got, problem.expected())
    assert shapes == {piece}


def test_a_sharded_length_splits_the_queries():
    problem = Problem(dropout=0.3)
    arrays = problem.placed(P("model", "data"))
    got, shapes, _ = run(problem.results, *arrays)
    assert_close(got, problem.expected())
    assert shapes == {"2,12,4,8"}
    assert got[0].sharding.is_equivalent_to(arrays[0].sharding, 4)


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_call_with_a_sharded_length(name):
    call = CALLS[name]()
    rows = call.floats[0].shape[1]
    sharding = NamedSharding(MESH, P(None, "model", "data"))

    def results(floats, others):
        floats = [*jax.lax.with_sharding_constraint(floats[:3], sharding), *floats[3:]]
        if not call.upstream:
            return call.attend(floats, others)
        outputs, pull = jax.vjp(lambda x: call.attend(x, others), floats)
        return [*outputs, *pull(call.upstream)[0]]

    got, shapes, _ = run(results, call.floats, call.others)
    call.check(got)
    piece = rows // 2 if call.splits_queries and rows % 2 == 0 else rows
    assert f"{len(call.floats[0])},{piece},2,6" in shapes


@has_explicit_axes
def test_a_sharded_length_on_explicit_axes_and_under_vmap():
    problem, mesh = Problem(), explicit_mesh()
    sharding = NamedSharding(mesh, P(None, None, ("data", "model")))
    arrays = [jax.device_put(np.stack([x, x]), sharding) for x in problem.arrays]
    with jax.set_mesh(mesh):
        got, shapes, _ = run(jax.vmap(problem.results), *arrays)
    assert_close(got, [np.stack([x, x]) for x in problem.expected()])
    assert shapes == {"8,6,4,8"} and jax.typeof(got[2]) == jax.typeof(arrays[1])


def test_a_batch_that_the_devices_do_not_divide():
    problem, sharding = Problem(batch=3), NamedSharding(MESH, BOTH)
    constrained = jax.jit(
        lambda *x: problem.results(*jax.lax.with_sharding_constraint(x, sharding))
    )
    assert_close(constrained(*problem.arrays), problem.expected())


def test_pieces_draw_the_dropout_of_the_whole():
    problem = Problem(dropout=0.3)
    got, shapes, moves = run(problem.results, *problem.placed(BOTH))
    assert_close(got, problem.expected())
    assert shapes == {"2,24,2,8"} and not moves


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_axis_of_vmap_stays_sharded_even_with_dropout(dropout):
    problem = Problem(dropout=dropout)
    spec = P("data", "model")
    arrays = [jax.device_put(np.stack([x, x]), NamedSharding(MESH, spec)) for x in problem.arrays]
    got, _, moves = run(jax.vmap(problem.results), *arrays)
    assert_close(got, [np.stack([x, x]) for x in problem.expected()])
    assert not moves


@pytest.mark.parametrize(
    ("name", "piece"), [("left padded", "1,43,2,6"), ("packed", "1,36,2,6"), ("paged", "1,3,2,6")]
)
def test_offsets_bounds_and_pages_follow_the_batch_and_the_heads(name, piece):
    """A pack and a pool have no batch axis."""
    case, of_heads = placed.CASES[name], P(None, None, "model")
    specs = [
        of_heads if name == "packed" else BOTH,
        *[BOTH if name == "left padded" else of_heads] * 2,
    ]
    arrays = [
        jax.device_put(x, NamedSharding(MESH, spec))
        for x, spec in zip(case.arrays, specs, strict=False)
    ]
    got, shapes, moves = run(placed.attend, *arrays, case.options)
    assert_close(got, case.expected()[0])
    assert shapes == {piece} and not moves


def explicit_mesh(second="Explicit"):
    types = jax.sharding.AxisType
    return Mesh(DEVICES, MESH.axis_names, axis_types=(types.Explicit, types[second]))


@has_explicit_axes
@pytest.mark.parametrize(
    ("is_set", "second", "dropout"),
    [(True, "Explicit", 0), (False, "Explicit", 0), (True, "Auto", 0), (True, "Explicit", 0.3)],
)
def test_explicit_meshes(is_set, second, dropout):
    problem, mesh = Problem(dropout=dropout), explicit_mesh(second)
    arrays = problem.placed(BOTH, mesh)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        got, _, moves = run(problem.results, *arrays)
    assert_close(got, problem.expected())
    assert not moves
    assert jax.typeof(got[0]) == jax.typeof(arrays[0])


@has_explicit_axes
def test_vmap_over_an_explicit_axis():
    problem, mesh = Problem(), explicit_mesh()
    sharding = NamedSharding(mesh, P("data", None, None, "model"))
    arrays = [jax.device_put(np.stack([x, x]), sharding) for x in problem.arrays]
    with jax.set_mesh(mesh):
        got, _, moves = run(jax.vmap(problem.results), *arrays)
    assert_close(got, [np.stack([x, x]) for x in problem.expected()])
    assert not moves


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_gradients_under_shard_map_sum_over_devices_for_what_they_share(wrap):
    q, k, d_out = normal(1, (4, LENGTH, 4, 8), (1, LENGTH, 2, 8), (4, LENGTH, 4, 8))

    def loss(q, k, scale, gain, d_out):
        keys = k.repeat(len(q), axis=0)
        out = wrap(lambda *x: attention(*x[:3], LAYOUT, scale=x[3]))(q, keys, keys, scale)
        return jax.lax.psum((out * gain * d_out).sum(), "data")

    specs = (P("data"), P(), P(), P(), P("data"))
    sharded = shard_map(loss, mesh=MESH, in_specs=specs, out_specs=P())
    got = jax.jit(jax.grad(sharded, range(4)))(q, k, SCALE, np.ones(8, "float32"), d_out)
    keys, visible = k.repeat(4, axis=0), LAYOUT.to_mask()[:, :LENGTH, :LENGTH]
    out, dq, dk, dv, _ = oracle.attention(q, keys, keys, d_out, visible, SCALE)
    d_gain = (out * d_out).sum((0, 1, 2))
    assert_close(got, [dq, (dk + dv).sum(0)[None], (dq * q).sum() / SCALE, d_gain])


def learned_problem(mesh, bias_shape):
    """Its arguments, of which only q, k and v are sharded, and a function for its results."""
    floats = learned.problem(batch=4, bias=bias_shape)
    placed = {
        name: jax.device_put(x, NamedSharding(mesh, BOTH if name in "qkv" else P()))
        for name, x in floats.items()
    }

    def results(*arrays):
        def loss(given):
            outputs = learned.attend(given, learned.REORDERED)
            return sum(
                (x * y).sum() for x, y in zip(outputs, learned.upstream(floats), strict=True)
            )

        gradients = jax.grad(loss)(dict(zip(floats, arrays, strict=True)))
        return [gradients[name] for name in floats]

    return results, placed.values(), learned.expected(floats)[2:]


@pytest.mark.parametrize(
    ("is_explicit", "bias_shape"),
    [(False, (1, 1, 96, 96)), pytest.param(True, (1, 4, 1, 96), marks=has_explicit_axes)],
)
def test_the_gradients_of_shared_biases_are_summed_over_all_shards(is_explicit, bias_shape):
    results, arrays, want = learned_problem(explicit_mesh() if is_explicit else MESH, bias_shape)
    got, shapes, _ = run(results, *arrays)
    assert_close(got, want)
    assert shapes == {"2,96,2,6", "2,96,2,8", f"1,{min(bias_shape[1], 2)},{bias_shape[2]},96"}


@pytest.mark.parametrize("left_out", [{}, {"bias": None}], ids=["bias", "passes"])
def test_biases_and_passes_under_shard_map(left_out):
    floats = learned.problem(batch=4, **left_out)
    specs = {name: P("data") if name in "qkv" else P() for name in floats}
    sharded = shard_map(
        lambda x: learned.attend(x, learned.REORDERED),
        mesh=MESH,
        in_specs=(specs,),
        out_specs=P("data"),
    )
    assert_close(learned.in_jax(jax.jit(sharded), floats), learned.expected(floats))


def selected_results(q, k, v, d_out):
    out, pull = jax.vjp(selected.choose_and_attend, q, k, v)
    return [out, *pull(d_out)]


@pytest.mark.parametrize(
    "way", ["jit", "shard_map", pytest.param("explicit", marks=has_explicit_axes)]
)
def test_choosing_and_attending_stay_sharded(way):
    arrays, function = selected.arrays(4), selected_results
    sharding = NamedSharding(explicit_mesh() if way == "explicit" else MESH, BOTH)
    if way == "shard_map":
        function = shard_map(function, mesh=MESH, in_specs=BOTH, out_specs=BOTH)
    got, shapes, moves = run(function, *jax.device_put(arrays, sharding))
    assert_close(got, selected.expected(*arrays))
    assert shapes == {"2,60,2,6", "2,60,2,8"} and not moves


@pytest.mark.parametrize("per_key_head", [False, True])
def test_chosen_ids_are_sharded_like_the_heads(per_key_head):
    q, k = selected.arrays(4)[:2]
    got, _, moves = run(
        lambda *x: top_blocks(*x, 8, 4, causal=True, per_query=True, per_key_head=per_key_head),
        *jax.device_put([q, k], NamedSharding(MESH, BOTH)),
    )
    assert (got.blocks == selected.top_ids(q, k, 4, per_key_head=per_key_head)).all()
    assert got.blocks.sharding.is_equivalent_to(NamedSharding(MESH, BOTH), 4) and not moves


@pytest.mark.parametrize(("batch", "heads"), [(1, 4), (4, 1)])
def test_ids_that_are_not_sharded_are_cut_or_shared(batch, heads):
    arrays, ids, at = selected.arrays(4), selected.any_ids(batch, 8, heads, 4), np.arange(60)
    floats = jax.device_put(arrays[:3], NamedSharding(MESH, BOTH))
    got, shapes, moves = run(attention, *floats, Selection(ids, 8))
    seen = selected.visible(ids, at, at, False, False)
    assert_close(got, oracle.attention(*arrays, seen, 8**-0.5)[0])
    assert shapes == {"2,60,2,6"} and not moves


def causal_problem():
    """A new layout, an input, and its result."""
    (x,) = normal(2, (4, 16, 2, 8))
    want = oracle.attention(x, x, x, x, np.tri(16, dtype=bool), 8**-0.5)[0]
    layout = patterns.causal().layout(16, block_size=8)
    return lambda x: attention(x, x, x, layout), x, want


@pytest.mark.parametrize(
    "first",
    ["shard_map", "jit of shard_map", "plain", pytest.param("set_mesh", marks=has_explicit_axes)],
)
def test_a_layout_keeps_nothing_of_its_first_caller(first):
    attend, x, want = causal_problem()
    sharded = shard_map(attend, mesh=MESH, in_specs=P("data"), out_specs=P("data"))
    if first == "set_mesh":
        with jax.set_mesh(explicit_mesh()):
            assert_close(attend(x), want)
    else:
        ways = {"shard_map": sharded, "jit of shard_map": jax.jit(sharded), "plain": attend}
        assert_close(ways[first](x), want)
    other = NamedSharding(Mesh(DEVICES[1], ("other",)), P("other"))
    for place in (DEVICES[1, 1], other):
        assert_close(attend(jax.device_put(x, place)), want)
    assert_close(jax.jit(sharded)(x), want)


@has_explicit_axes
def test_shard_map_over_some_of_the_axes():
    attend, x, want = causal_problem()
    for mesh in (MESH, explicit_mesh()):
        with jax.set_mesh(mesh):
            sharded = shard_map(
                attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
            )
            assert_close(jax.jit(sharded)(jax.device_put(x, NamedSharding(mesh, BOTH))), want)


def test_a_sharded_program_can_be_exported():
    attend, x, want = causal_problem()
    x = jax.device_put(x, NamedSharding(MESH, BOTH))
    ours = [jax.export.DisabledSafetyCheck.custom_call("blocksparse")]
    assert_close(jax.export.export(jax.jit(attend), disabled_checks=ours)(x).call(x), want)


def test_sharded_programs_differ_in_more_than_a_pointer_when_an_attribute_does():
    x = Problem().placed(BOTH)[0]

    def text(softcap):
        lowered = jax.jit(lambda x: attention(x, x, x, LAYOUT, softcap=softcap)).lower(x)
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())

    assert text(1.0) == text(1.0) != text(2.0)
