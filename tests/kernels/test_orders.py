"""The fused op with the inputs q_order and k_order, in orders that no planner would choose."""

import numpy as np
import pytest

import blocksparse as bs
from tools.cases import oracle
from tools.cases.biases import Biases
from tools.cases.orders import OPTIONS, SPARE, OrderCase, in_runs, shuffled, strided


@pytest.mark.parametrize(
    ("block_size", "order", "dtype"),
    [
        (8, shuffled, "float32"),
        (16, in_runs, "float16"),
        (32, strided, "bfloat16"),
        (64, shuffled, "float32"),
    ],
)
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_any_order_gives_the_plain_results(run, block_size, order, dtype, options):
    OrderCase(block_size, order=order, dtype=dtype, seed=block_size, **options).check(run)


@pytest.mark.parametrize(
    ("block_size", "order", "dtype", "broadcast", "options"),
    [
        (16, shuffled, "float32", (), OPTIONS),
        (8, in_runs, "bfloat16", (0, 1), {"batch": 2, "spare_queries": 70, "spare_keys": 30}),
        (32, strided, "float32", (2,), {"alibi": True, "spare_slots": 40}),
    ],
)
def test_biases_go_by_tokens(run, block_size, order, dtype, broadcast, options):
    biases = Biases(reach=20, broadcast=broadcast)
    OrderCase(block_size, order=order, dtype=dtype, biases=biases, **options).check(run)


@pytest.mark.parametrize("order", [shuffled, in_runs, strided])
def test_whole_tiles_may_have_no_token(run, order):
    OrderCase(8, 20, 30, spare_queries=90, spare_keys=70, spare_slots=100, order=order).check(run)


@pytest.mark.parametrize(("q_len", "k_len"), [(1, 90), (3, 5), (0, 20), (20, 0)])
def test_few_tokens(run, q_len, k_len):
    OrderCase(16, q_len, k_len, spare_queries=2, spare_keys=1).check(run)


@pytest.mark.parametrize("hides_spare_slots", [True, False])
def test_full_blocks_with_tokens_past_the_rows(run, hides_spare_slots):
    lengths = {"spare_queries": 14, "spare_keys": 10, "spare_slots": 16 * (not hides_spare_slots)}
    OrderCase(pattern=bs.patterns.full(), hides_spare_slots=hides_spare_slots, **lengths).check(run)


def test_strides_and_shared_key_heads(run):
    OrderCase(memory="mixed", batch=2, kv_heads=2, dv=40, order=strided).check(run)


def test_long_strides_repeat_bit_for_bit(cpu):
    pattern = bs.patterns.causal() & bs.patterns.strided(3)
    case = OrderCase(16, 700, 700, d=64, dv=64, pattern=pattern, order=strided)
    oracle.assert_same_bits(case.check(cpu), case.check(cpu))


def replacing(name, old, new):
    def damage(tables):
        return tables | {name: np.where(tables[name] == old, new, tables[name]).astype(np.uint32)}

    return damage


@pytest.mark.parametrize("name", ["q_order", "k_order"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (7, 8, r"\[\d+\] must be spare, or a token below \d+ that no other slot has, got 8"),
        (SPARE, 3, r"\[\d+\] must be spare, .* got 3"),
        (7, 70, r"\[\d+\] must be spare, .* got 70"),
        (7, 2**31, r"\[\d+\] must be spare, .* got 2147483648"),
        (7, SPARE, r" must have each of the \d+ tokens, but lacks 7"),
    ],
)
def test_an_order_must_hold_each_token_once(cpu, name, old, new, message):
    with pytest.raises(ValueError, match=name + message):
        OrderCase().check(cpu, replacing(name, old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t | {"q_order": t["q_order"][:-1]}, "q_order must have .* in whole blocks"),
        (lambda t: t | {"k_order": t["k_order"][:16]}, "k_order must have from 70 to"),
        (lambda t: {name: t[name] for name in t if name != "k_order"}, "go together"),
        (lambda t: t | {"q_offset": np.array([0])}, "cannot be given with q_offset"),
    ],
)
def test_orders_of_the_wrong_form_are_refused(run, damage, message):
    with pytest.raises(ValueError, match=message):
        OrderCase().check(run, damage)
