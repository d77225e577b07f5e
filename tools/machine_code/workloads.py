"""Calls of the package, each compared with float64. They yield after each step that has a cost."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

import blocksparse as bs
from blocksparse._backends.torch import calls
from blocksparse._kernels import FORMAT_VERSION
from tools.cases import oracle
from tools.cases.attention import kept_by_dropout
from tools.machine_code.targets import Step

# Of the relative L2 error. float32 is multiplied as TF32.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-3}


def _normal(*shapes: Sequence[int], dtype: Any = torch.bfloat16) -> list[torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(dtype) for shape in shapes]


def _array(x: torch.Tensor) -> np.ndarray:
    return x.detach().double().numpy()


def _step(name: str, flops: int, got: Sequence[torch.Tensor], want: Sequence[np.ndarray]) -> Step:
    errors = [
        np.linalg.norm(_array(x) - y) / np.linalg.norm(y) for x, y in zip(got, want, strict=True)
    ]
    return Step(name, flops, float(np.max(errors)), _TOLERANCES[got[0].dtype])


def _both_passes(
    sparsity: Any, visible: np.ndarray, scores: int, size: int, dtype: Any, **options: Any
) -> Iterator[Step]:
    """One head, of which `scores` count as useful. Backward counts five products."""
    length, rate = len(visible), options.get("dropout", 0)
    *inputs, upstream = tensors = _normal(*[(1, length, 1, size)] * 4, dtype=dtype)
    positions = np.arange(length)
    kept = kept_by_dropout(rate, (options.get("seed", 0), 0), 1, positions[None], length)
    bias = -np.abs(positions[:, None] - positions) * options.get("alibi_slopes", 0)
    want = oracle.attention(
        *map(_array, tensors), visible, size**-0.5, options.get("softcap"), bias, kept / (1 - rate)
    )
    out = bs.attention(*(x.requires_grad_() for x in inputs), sparsity, **options)
    yield _step("forward", 4 * size * scores, [out], want[:1])
    yield _step(
        "backward", 10 * size * scores, torch.autograd.grad(out, inputs, upstream), want[1:4]
    )


def fused(
    layout: bs.Layout, size: int = 64, dtype: Any = torch.bfloat16, **options: Any
) -> Iterator[Step]:
    """A `key_mask` or `segment_ids` must hide nothing."""
    scores = int(layout.to_blocks().sum()) * layout.block_size**2
    return _both_passes(layout, layout.to_mask()[0], scores, size, dtype, **options)


def variants(layout: bs.Layout) -> Iterator[Step]:
    """The kernels of 16 bits are compiled one by one, so the compiler may get any one wrong."""
    options: dict[str, dict[str, Any]] = {
        "plain": {},
        "dropout": {"dropout": 0.1, "seed": 0},
        "ALiBi": {"alibi_slopes": [0.02]},
    }
    for dtype, size, name in product((torch.bfloat16, torch.float16), (64, 80, 128, 256), options):
        for step in fused(layout, size, dtype, **options[name]):
            yield step._replace(name=f"{step.name}, {dtype}, size {size}, {name}")


def selected(block_size: int, count: int, per_query: bool, length: int = 512) -> Iterator[Step]:
    """Causal, with random ids that may repeat."""
    repeats = 1 if per_query else block_size
    own = np.arange(0, length, repeats)[:, None] // block_size
    ids = np.random.default_rng(0).integers(own + 1, size=(len(own), count))
    is_chosen = (ids[..., None] == np.arange(length) // block_size).any(axis=1)
    visible = np.tril(is_chosen.repeat(repeats, axis=0))
    blocks = torch.from_numpy(ids).int()[None, :, None]
    selection = bs.Selection(blocks, block_size, causal=True, per_query=per_query)
    return _both_passes(selection, visible, int(visible.sum()), 64, torch.bfloat16)


def masked(layout: bs.Layout | None, causal: bool, hider: str | None) -> Iterator[Step]:
    """Three documents, which `hider` keeps apart: "mask", "bias", or nothing."""
    document = np.searchsorted([130, 320], np.arange(512), side="right")
    allowed = (document[:, None] == document) | (hider is None)
    visible = allowed & (layout.to_mask()[0] if layout else True)
    visible = np.tril(visible) if causal else visible
    mask = torch.from_numpy(allowed)[None, None]
    hiders = {"mask": mask, "bias": torch.where(mask, 0, -torch.inf)}
    options: dict[str, Any] = {hider: hiders[hider]} if hider else {}
    scores = int(visible.reshape(8, 64, 8, 64).any(axis=(1, 3)).sum()) * 64**2
    return _both_passes(layout, visible, scores, 64, torch.bfloat16, causal=causal, **options)


def cached(queries: int, page_size: int | None = None, has_layout: bool = True) -> Iterator[Step]:
    """The last queries of a causal call, with four heads to a key head and NaN after their keys."""
    capacity, written, heads, size = 512, 301, 4, 64
    q, k, v = _normal((1, queries, heads, size), *[(1, capacity, 1, size)] * 2)
    visible = np.tri(queries, capacity, written - queries, dtype=bool)
    want = oracle.attention(*map(_array, (q, k, v, q)), visible, size**-0.5)
    k[:, written:] = v[:, written:] = torch.nan
    pages = {}
    if page_size:
        order = torch.from_numpy(np.random.default_rng(0).permutation(capacity // page_size))
        k, v = (x.view(-1, page_size, 1, size)[order] for x in (k, v))
        pages = {"page_table": order.argsort()[None], "k_lengths": torch.tensor([written])}
    layout = bs.patterns.causal().layout(capacity) if has_layout else None
    out = bs.attention(q, k, v, layout, causal=not has_layout, q_offset=written - queries, **pages)
    yield _step("forward", 4 * size * heads * int(visible.sum()), [out], want[:1])


def top_blocks(per_query: bool) -> Iterator[Step]:
    """The error is in the scores of the chosen blocks, so that a near tie may go either way."""
    length, block_size, count, size = 512, 16, 6, 64
    q, k = _normal(*[(1, length, 1, size)] * 2)
    rows = _array(q).reshape(-1, 1 if per_query else block_size, size).mean(axis=1)
    scores = rows @ _array(k).reshape(-1, block_size, size).mean(axis=1).T
    ids = bs.top_blocks(q, k, block_size, count, per_query=per_query).blocks[0, :, 0].numpy()
    chosen = np.sort(np.take_along_axis(scores, ids, axis=1))
    best = np.sort(scores)[:, -count:]
    error = np.abs(chosen - best).max() / scores.std() if (np.diff(ids) > 0).all() else np.inf
    yield Step("ids", 2 * size * scores.size, float(error), _TOLERANCES[q.dtype])


def chain(layout: bs.Layout) -> Iterator[Step]:
    """The raw ops. The softmax is given the FLOPs of one product."""
    bst, length, size, scale = bs.BlocksparseTransformer(layout), layout.shape[1], 64, 0.05
    names = "nt_lut", "nn_lut", "tn_lut"
    tables = {name: calls.from_numpy(getattr(bst, name).view(np.uint32), "cpu") for name in names}
    lengths = {"q_len": length, "k_len": length}
    attributes = {"version": FORMAT_VERSION, "block_size": bst.blk_size, "heads": 1, **lengths}
    flops = 2 * size * bst.blocks * bst.blk_size**2

    def run(name: str, **inputs: torch.Tensor) -> torch.Tensor:
        typed: dict[str, Any] = {} if name in ("NN", "TN") else {"dtype": "bfloat16"}
        return calls.run(f"Blocksparse{name}", inputs | tables, attributes | typed)[0]

    (x,) = _normal((1, length, size))
    scores = run("NT", a=x, b=x)
    yield _step("NT", flops, [scores], [bst.nt_test(_array(x), _array(x))])
    weights = run("Softmax", x=scores, scale=torch.tensor(scale))
    yield _step("Softmax", flops, [weights], [bst.masked_softmax_test(_array(scores), scale)])
    for name, reference in (("NN", bst.nn_test), ("TN", bst.tn_test)):
        yield _step(
            name, flops, [run(name, a=weights, b=x)], [reference(_array(weights), _array(x))]
        )
