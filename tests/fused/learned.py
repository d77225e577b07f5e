"""A call with every learned term, and its answer from dense attention in float64."""

import numpy as np
import pytest

import blocksparse as bs
from tools.cases.inputs import normal
from tools.cases.reordering import reordered

torch = pytest.importorskip("torch")

LENGTH = 96
_PATTERN = bs.patterns.parse("causal & (window(3, 0) | strided(8))")
PLAIN = _PATTERN.layout(LENGTH, block_size=8)
REORDERED = reordered(_PATTERN, LENGTH, block_size=8)  # with a `bias`, it runs as PLAIN
_I, _J = np.ogrid[:LENGTH, :LENGTH]
VISIBLE = (_J <= _I) & ((_I - _J <= 3) | ((_I - _J) % 8 == 0))


def problem(batch=2, length=LENGTH, seed=0, **other_shapes):
    """The arguments that have a gradient, by name. A shape of None leaves one out."""
    shapes = {
        "q": (batch, length, 4, 8),
        "k": (batch, length, 2, 8),
        "v": (batch, length, 2, 6),
        "relative_bias": (4, 21),
        "bias": (1, 4, length, length),
        "sink_logits": (4,),
        "alibi_slopes": (4,),
    }
    shapes = {name: x for name, x in (shapes | other_shapes).items() if x is not None}
    floats = dict(zip(shapes, normal(seed, *shapes.values()), strict=True))
    if "alibi_slopes" in floats:
        floats["alibi_slopes"] /= 16
    return floats


def attend(floats, layout=PLAIN, **options):
    return bs.attention(layout=layout, **floats, **options, return_lse=True)


def upstream(floats):
    """The gradients of out and lse."""
    rows = tuple(floats["q"].shape[:3])
    return normal(9, (*rows, floats["v"].shape[3]), rows)


def expected(floats, visible=VISIBLE):
    """[out, lse, the gradient of each of `floats`]. A query must see a key or the sink."""
    x = {name: torch.tensor(np.float64(y), requires_grad=True) for name, y in floats.items()}
    length = x["q"].shape[1]
    distance = torch.tensor(_J - _I)[:length, :length]
    k, v = (x[name].repeat_interleave(2, 2) for name in "kv")
    scores = torch.einsum("bihd,bjhd->bhij", x["q"], k) * x.get("scale", 8**-0.5)
    scores = scores + x.get("bias", 0)
    if "relative_bias" in x:
        reach = x["relative_bias"].shape[1] // 2
        scores = scores + x["relative_bias"][:, distance.clamp(-reach, reach) + reach]
    if "alibi_slopes" in x:
        scores = scores - x["alibi_slopes"][:, None, None] * distance.abs()
    scores = scores.where(torch.tensor(visible[..., :length, :length]), -torch.inf)
    if "sink_logits" in x:
        scores = torch.cat([scores, x["sink_logits"][:, None, None].expand_as(scores[..., :1])], 3)
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(3)[..., :length], v)
    results = [out, scores.logsumexp(3).transpose(1, 2)]
    seeds = [torch.tensor(np.float64(y)) for y in upstream(floats)]
    results += torch.autograd.grad(results, list(x.values()), seeds)
    return [y.detach().numpy() for y in results]


def in_torch(function, floats, seeds=None):
    """As `expected`, of function(floats). So are the next two."""
    leaves = {name: torch.as_tensor(x).clone().requires_grad_() for name, x in floats.items()}
    results = function(leaves)
    seeds = [torch.tensor(x).to(y) for x, y in zip(seeds or upstream(floats), results, strict=True)]
    gradients = torch.autograd.grad(results, list(leaves.values()), seeds)
    assert [x.dtype for x in gradients] == [x.dtype for x in leaves.values()]
    return [x.detach().float().numpy() for x in (*results, *gradients)]


def in_tensorflow(function, floats, seeds=None):
    import tensorflow as tf

    leaves = {name: tf.constant(x) for name, x in floats.items()}
    with tf.GradientTape() as tape:
        tape.watch(leaves)
        results = list(function(leaves))
    seeds = [*map(tf.constant, seeds or upstream(floats))]
    return [*results, *tape.gradient(results, list(leaves.values()), seeds)]


def in_jax(function, floats, seeds=None):
    import jax

    @jax.jit  # or each small step would be compiled alone
    def step(given, seeds):
        results, pull = jax.vjp(lambda x: tuple(function(x)), given)
        (gradients,) = pull(seeds)
        return [*results, *(gradients[name] for name in floats)]

    return step(floats, tuple(seeds or upstream(floats)))
