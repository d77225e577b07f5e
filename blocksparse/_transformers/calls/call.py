"""One call of a model's attention, in the fused op's terms, and its parts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blocksparse._transformers.calls import gradients
from blocksparse._transformers.masks.mask import Mask, is_visible, is_zero
from blocksparse.torch import attention

Options = dict[str, Any]
Results = tuple[Tensor, ...]  # the output and, under `return_lse`, the lse


def _attend(**arguments: Any) -> Results:
    results = attention(**arguments)
    return results if isinstance(results, tuple) else (results,)


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    options: Options

    def run(self, layout: Any, **more: Any) -> Results:
        arguments = {"q": self.q, "k": self.k, "v": self.v, **self.options, **more}
        if "tolerance" in arguments:
            return gradients.with_tolerance(_attend, arguments | {"layout": layout})
        return _attend(layout=layout, **arguments)

    def with_options(self, **options: Any) -> "Call":
        return self._replace(options={**self.options, **options})

    def within(self, visible: Tensor) -> "Call":
        """Hides all else too."""
        own = self.options.get("mask")
        return self.with_options(mask=visible if own is None else own & visible)

    def visible(self) -> Tensor:
        """What its dense mask shows, `[batch or 1, heads or 1, q_len or 1, k_len]`."""
        flags = [is_visible(self.options[x]) for x in ("mask", "bias") if x in self.options]
        return flags[0] if len(flags) == 1 else flags[0] & flags[1]

    def with_documents(self, ids: Tensor | None) -> "Call":
        rule = self.mask.rule._replace(documents=ids)
        return self._replace(mask=self.mask._replace(rule=rule))

    def offsets(self, from_first_real: bool) -> Options:
        """Those that are needed: with any, the op takes no reordered passes."""
        q_offset, k_offset, padding = (
            self.mask.query_offset(),
            self.mask.k_offset,
            self.mask.padding,
        )
        if from_first_real and not is_zero(padding):
            q_offset, k_offset = q_offset - padding, k_offset - padding
        if not is_zero(k_offset):
            return {"q_offset": q_offset, "k_offset": k_offset}
        is_square = self.q.shape[1] == self.k.shape[1]
        return {} if is_zero(q_offset) and is_square else {"q_offset": q_offset}

    def reseeded(self) -> "Call":
        """For a part of a call, or all parts would drop the same weights."""
        if "seed" not in self.options:
            return self
        return self.with_options(seed=torch.randint_like(self.options["seed"], 2**62))

    def picked(
        self, queries: Callable[[Tensor], Tensor], keys: Callable[[Tensor], Tensor]
    ) -> "Call":
        """With other rows. The functions pick them from a tensor `[batch, rows, ...]`."""
        options, batch = dict(self.options), self.q.shape[0]
        if "key_mask" in options:
            options["key_mask"] = keys(options["key_mask"])
        if "segment_ids" in options:
            of_queries, of_keys = options["segment_ids"]
            options["segment_ids"] = queries(of_queries), keys(of_keys)
        for name in "mask", "bias":
            if name in options:
                x = keys(options[name].expand(batch, -1, -1, -1).transpose(1, 3)).transpose(1, 3)
                if x.shape[2] != 1:
                    x = queries(x.expand(batch, -1, -1, -1).transpose(1, 2)).transpose(1, 2)
                options[name] = x
        return Call(queries(self.q), keys(self.k), keys(self.v), self.mask, options)

    def part(self, sample: int, rows: slice) -> "Call":
        """Some rows of one sample, both as queries and as keys."""

        def pick(x: Tensor) -> Tensor:
            return x[sample : sample + 1, rows]

        return self.picked(pick, pick).reseeded()

    def samples(self) -> list["Call"]:
        """They come from `split`, since the gradient of each slice would be as large as all."""
        if self.q.shape[0] == 1:
            return [self]
        pieces = zip(self.q.split(1), self.k.split(1), self.v.split(1), strict=True)
        return [
            self.part(sample, slice(None))._replace(q=q, k=k, v=v)
            for sample, (q, k, v) in enumerate(pieces)
        ]


def concatenated(parts: Sequence[Results], axis: int) -> Results:
    return (
        parts[0] if len(parts) == 1 else tuple(torch.cat(x, axis) for x in zip(*parts, strict=True))
    )
