"""Cases of the fused op in orders that no planner would choose."""

from dataclasses import dataclass

import numpy as np

import blocksparse as bs
from blocksparse._fused.tables import attention_inputs
from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.biases import Biases

SPARE = 2**32 - 1
OPTIONS = EVERY_OPTION | {"q_offset": None}


def shuffled(rng, tokens, slots):
    return rng.permutation(np.r_[np.arange(tokens), np.full(slots - tokens, SPARE)])


def in_runs(rng, tokens, slots):
    """Runs of adjacent tokens, and of spare slots, that may fill whole blocks."""
    order = np.r_[np.arange(tokens), np.full(slots - tokens, SPARE)]
    runs = np.split(order, np.sort(rng.integers(0, slots, 6)))
    return np.concatenate([runs[n] for n in rng.permutation(len(runs))])


def strided(rng, tokens, slots):
    order = np.argsort(np.arange(slots) % 3, kind="stable")
    return np.where(order < tokens, order, SPARE)


@dataclass(frozen=True)
class OrderCase(AttentionCase):
    order: object = shuffled
    spare_slots: int = 5  # at least
    hides_spare_slots: bool = True

    def _mask(self):
        return self._layout((self.q_len + self.spare_queries, self.k_len + self.spare_keys))[1]

    def _tables(self, mask, order):
        """The inputs that take the place of the plain layout's."""
        rng, size, lengths = np.random.default_rng(self.seed), self.block_size, mask.shape[1:]
        queries, keys = (order(rng, n, -(-(n + self.spare_slots) // size) * size) for n in lengths)
        mask = np.pad(mask, [(0, 0), (0, 1), (0, 1)])
        mask[:, -1] = mask[:, :, -1] = not self.hides_spare_slots
        mask = mask[:, queries.clip(max=lengths[0])][:, :, keys.clip(max=lengths[1])]
        orders = {"q_order": queries.astype(np.uint32), "k_order": keys.astype(np.uint32)}
        return attention_inputs(bs.Layout.from_mask(mask, size)) | orders

    def reordering(self, run, damage=lambda tables: tables):
        """Takes a call under the plain layout, and runs it in this order."""
        tables = damage(self._tables(self._mask(), self.order))

        def reordered(name, inputs, attributes):
            inputs = {key: x for key, x in inputs.items() if key != "mask_bits"}
            return run(name, inputs | tables, attributes)

        return reordered

    def check(self, run, damage=lambda tables: tables):
        return super().check(self.reordering(run, damage))

    def _shielded_keys(self, placed, live, options):
        """Other keys share their blocks with visible ones, in some order."""
        return ~options.get("key_mask", np.ones(placed.k_shape, bool))


ORDER_CASES = [
    OrderCase(8, 90, 40, 21, 7, seed=1, **OPTIONS),
    OrderCase(16, 130, 50, 64, 64, "bfloat16", seed=2, order=in_runs),
    OrderCase(32, 70, 50, 16, 40, "float16", seed=3, biases=Biases(20, broadcast=()), alibi=True),
    OrderCase(64, 150, 30, seed=4, hides_spare_slots=False),
]
