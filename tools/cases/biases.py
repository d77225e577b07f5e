"""The learned biases of an AttentionCase: their inputs, and what their gradients must be."""

from dataclasses import dataclass

import numpy as np

from tools.cases import masks, oracle, strides

BROADCASTS = [(), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]


@dataclass(frozen=True)
class Biases:
    """With these, a case also checks the gradients of the tables, ALiBi's among them."""

    reach: int | None = None  # of relative_bias, if there is one
    shared_table: bool = False
    broadcast: tuple[int, ...] | None = None  # the axes of size 1 of `bias`, if there is one
    narrow: bool = False  # `bias` has the type of q
    memory: str | None = None  # of `bias`: one of strides.ORDERS
    patchy: bool = False  # whole blocks of `bias` are -inf

    def inputs(self, case, placed, rng):
        inputs = {}
        if self.reach is not None:
            shape = 1 if self.shared_table else case.heads, 2 * self.reach + 1
            inputs["relative_bias"] = rng.standard_normal(shape, np.float32)
        if self.broadcast is not None and "page_table" not in placed.options:
            shape = masks.score_shape(case, placed, self.broadcast)
            bias = rng.standard_normal(shape, np.float32)
            bias[rng.random(shape) < 0.1] = -np.inf
            bias[:, :, 3::11] = -np.inf
            if self.patchy:
                bias[~masks.patchy(rng, shape, 2 * case.block_size)] = -np.inf
            bias = bias.astype(case.dtype if self.narrow else "float32")
            inputs["bias"] = strides.repeated(bias, self._shared_axes)
        return inputs

    @property
    def _shared_axes(self):
        return strides.shared_axes("bias", self.memory)

    def poisoned(self, lookups):
        """The inputs, with NaN in each element that no visible score has."""
        inputs = {}
        for name, x in lookups.inputs.items():
            axes = self._shared_axes if name == "bias" else ()
            unused = lookups.unused(name).all(axes, keepdims=True)
            inputs[name] = x = np.where(unused, x.dtype.type(np.nan), x)
            if name == "bias":
                inputs[name] = strides.repeated(x, axes) if axes else strides.stored(x, self.memory)
        return inputs


class Lookups:
    """Which element of each bias a score has. Scores are [sequences, heads, queries, keys]."""

    def __init__(self, placed, options, visible):
        self.inputs = {name: options[name] for name in ("relative_bias", "bias") if name in options}
        self._visible, self._samples = visible, placed.q_shape[0]
        sequence, self._head, query, key = np.nonzero(visible)
        self._sample, row = np.divmod(placed.queries[sequence, query], max(1, placed.q_shape[1]))
        self._lag = placed.key_positions[sequence, key] - placed.positions[sequence, query]
        self._index = {}
        if "relative_bias" in options:
            heads, size = options["relative_bias"].shape
            entry = self._lag.clip(-(size // 2), size // 2) + size // 2
            self._index["relative_bias"] = self._head % heads, entry
        if "bias" in options:
            column = placed.keys[sequence, key] % max(1, placed.k_shape[1])
            index = self._sample, self._head, row, column
            self._index["bias"] = tuple(map(np.mod, index, options["bias"].shape))

    def total(self):
        total = np.zeros(self._visible.shape)
        for name, x in self.inputs.items():
            total[self._visible] += oracle.float64(x)[self._index[name]]
        return total

    def unused(self, name):
        unused = np.ones(self.inputs[name].shape, bool)
        unused[self._index[name]] = False
        return unused

    def check(self, gradients, d_scores, terms, has_alibi, tolerance):
        """Of [d_relative_bias, d_alibi_slopes], and d_bias after them if there is a `bias`.

        A score's gradient is a difference, of which `terms` has the second part.
        """
        d_relative, d_alibi, *d_bias = gradients
        per_head, distances = (self._samples, self._visible.shape[1]), np.zeros(terms.shape)
        distances[self._visible] = abs(self._lag)

        def compare(got, shape, index, factor=1.0, sums_keys=True):
            want, size = np.zeros(shape), factor * terms
            np.add.at(want, index, (factor * d_scores)[self._visible])
            floor = np.linalg.norm(size.sum(axis=3) if sums_keys else size)
            oracle.assert_close(got, want, tolerance, max(1.0, floor))
            is_reached = np.zeros(shape, bool)
            is_reached[index] = True
            assert got.dtype == np.float32 and not got[~is_reached].any()

        if has_alibi:
            compare(d_alibi, per_head, (self._sample, self._head), -distances)
        else:
            assert d_alibi.shape == per_head and not d_alibi.any()
        if "relative_bias" in self.inputs:
            index = self._sample, self._head, self._index["relative_bias"][1]
            compare(d_relative, (*per_head, self.inputs["relative_bias"].shape[1]), index)
        else:
            assert d_relative.shape == (*per_head, 0)
        if "bias" in self.inputs:
            bias = self.inputs["bias"]
            compare(*d_bias, bias.shape, self._index["bias"], sums_keys=False)
            assert not d_bias[0][oracle.float64(bias) == -np.inf].any()
