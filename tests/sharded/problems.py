"""Random sequences for several devices, with their answers in float64."""

import numpy as np

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

HEADS = 4
BY_ROWS = ("q", "k", "v", "key_mask", "segment_ids", "d_out", "d_lse")


def random_mask(rng, length, block_size):
    """Bands, causal rules, global tokens and scattered blocks, for one head or for each."""

    def one_head():
        i, j = np.ogrid[:length, :length]
        mask = (i - j <= rng.integers(0, 2 * block_size)) & (j - i <= rng.integers(0, block_size))
        blocks = rng.random((length // block_size,) * 2) < rng.choice([0, 0.05, 0.3, 1])
        mask |= blocks[i // block_size, j // block_size] & (rng.random(mask.shape) < 0.9)
        mask |= j < rng.integers(0, 4)
        mask &= (j <= i) | (rng.random() < 0.5)
        return mask & (rng.random((length, 1)) < 0.97)  # some queries see nothing

    return np.stack([one_head() for _ in range(rng.choice([1, HEADS]))])


class Problem:
    """`inputs` get gradients. The loss is `sum(out * d_out) + sum(lse * d_lse)`."""

    def __init__(self, seed, count, mask=None, block_size=None):
        rng = np.random.default_rng(seed)
        block_size = block_size or int(rng.choice([8, 16, 32, 64]))
        if mask is None:
            length = count * block_size * int(rng.integers(1, 1 + 160 // block_size))
            mask = random_mask(rng, length, block_size)
        self.mask, length = mask, mask.shape[-1]
        self.partition = bs.Layout.from_mask(mask, block_size).partition(count)
        self.positions = self.partition.positions
        rows, kv_heads = (int(rng.integers(1, 3)), length), int(rng.choice([1, 2, 4]))
        sizes = (HEADS, 8), (kv_heads, 8), (kv_heads, 6), (HEADS, 6), (HEADS,)
        q, k, v, d_out, d_lse, sinks = normal(seed, *((*rows, *x) for x in sizes), (HEADS,))
        self.inputs = {"q": q, "k": k, "v": v, "scale": np.float32(0.4)}
        self.others = {"d_out": d_out, "d_lse": d_lse}
        if rng.random() < 0.5:
            self.inputs["sink_logits"] = sinks
        if rng.random() < 0.5:
            self.others["key_mask"] = rng.random(rows) < 0.8
        if rng.random() < 0.5:
            self.others["segment_ids"] = rng.integers(0, 2, rows, np.int32)
        self.softcap = 3.0 if rng.random() < 0.5 else None

    def pieces(self, positions):
        """Its inputs and its other arrays, for those rows."""
        return [
            {name: x[:, positions] if name in BY_ROWS else x for name, x in some.items()}
            for some in (self.inputs, self.others)
        ]

    def attend(self, inputs, others, **options):
        given = {name: x for name, x in others.items() if not name.startswith("d_")}
        return bs.sharded_attention(
            **inputs,
            **given,
            **options,
            partition=self.partition,
            softcap=self.softcap,
            return_lse=True,
        )

    def expected(self):
        """By name: `out`, `lse` and the gradient of each input."""
        q, k, v, scale = (self.inputs[name] for name in ("q", "k", "v", "scale"))
        d_out, d_lse = self.others["d_out"], self.others["d_lse"]
        real = self.others.get("key_mask", np.ones(q.shape[:2], bool))
        ids = self.others.get("segment_ids", np.zeros(q.shape[:2]))
        visible = self.mask & real[:, None, None] & (ids[:, None, :, None] == ids[:, None, None])
        # The sink is one more key of zeros, with a value of zeros, and its logit as a bias.
        sinks = self.inputs.get("sink_logits", np.full(HEADS, -np.inf))
        k, v = (np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (k, v))
        visible = np.pad(visible, [(0, 0)] * 3 + [(0, 1)], constant_values=True)
        bias = np.pad(sinks[:, None, None], [(0, 0), (0, 0), (q.shape[1], 0)])
        out, dq, dk, dv, lse, d_bias = oracle.biased_attention(
            q, k, v, d_out, visible, scale, self.softcap, bias, d_lse=d_lse
        )
        gradients = {"q": dq, "k": dk[:, :-1], "v": dv[:, :-1], "scale": (dq * q).sum() / scale}
        gradients["sink_logits"] = d_bias[..., -1].sum((0, 2))
        return {"out": out, "lse": lse, **{name: gradients[name] for name in self.inputs}}

    def check(self, of_devices, tolerance=2e-5):
        """Each device has its rows, and its share of the other gradients."""
        back = self.positions.ravel().argsort()
        for name, want in self.expected().items():
            parts = [oracle.float64(results[name]) for results in of_devices]
            if want.ndim < 2:  # a sum of many terms that cancel
                oracle.assert_close(sum(parts), want, tolerance, self.inputs["q"].size ** 0.5)
                continue
            got = np.concatenate(parts, axis=1)[:, back]
            assert (np.isneginf(got) == np.isneginf(want)).all()
            oracle.assert_close(
                *(np.where(np.isneginf(want), 0, x) for x in (got, want)), tolerance
            )


def special_masks(count, block_size=64, blocks=2):
    """By name, for the routes that random ones may miss."""
    i, j = np.ogrid[: count * blocks * block_size, : count * blocks * block_size]
    rows = blocks * block_size
    return {
        "nothing travels": (i // rows == j // rows)[None],
        "causal": (j <= i)[None],
        "all keys travel": ((i + j) % 7 != 0)[None],
        "the first device receives nothing": ((i // rows == j // rows) | (j < rows))[None],
        "no device has keys of its own": (j == (i + rows) % len(i))[None],
    }
