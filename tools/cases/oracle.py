"""Dense attention in float64, which shares no code with the package."""

import numpy as np


def float64(x):
    return np.asarray(x).astype(np.float64)


def assert_close(got, want, tolerance=2e-5, floor=0.0):
    """By relative L2 error. `floor` is the size of the terms of a result that may cancel."""
    if isinstance(want, list | tuple):
        for one, other in zip(got, want, strict=True):
            assert_close(one, other, tolerance, floor)
        return
    got, want = float64(got), float64(want)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    error, norm = np.linalg.norm(got - want), max(np.linalg.norm(want), floor)
    assert error <= tolerance * norm, f"error {error:.3g} on a norm of {norm:.3g}"


def assert_same_bits(got, want):
    for one, other in zip(got, want, strict=True):
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


def attention(*arguments, **options):
    """[out, dq, dk, dv, lse], by `biased_attention`."""
    return biased_attention(*arguments, **options)[:5]


def biased_attention(q, k, v, d_out, visible, scale, softcap=None, bias=0.0, kept=1.0, d_lse=0.0):
    """[out, dq, dk, dv, lse, d_bias] for inputs [batch, length, heads, size].

    `visible`, `bias` and `kept`, dropout's factors, broadcast to [batch, heads, q_len, k_len],
    which is the shape of d_bias.
    """
    q, k, v, d_out = (float64(x).swapaxes(1, 2) for x in (q, k, v, d_out))
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = scale * q @ k.swapaxes(2, 3)
    slope = 1.0
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
        slope = 1 - (scores / softcap) ** 2
    scores = np.where(visible, scores + bias, -np.inf)
    top = scores.max(axis=3, keepdims=True, initial=-np.inf)
    top = np.where(np.isinf(top), 0, top)
    with np.errstate(divide="ignore"):  # a query that sees no key
        lse = top + np.log(np.exp(scores - top).sum(axis=3, keepdims=True))
    weights = np.exp(scores - np.where(np.isinf(lse), 0, lse))

    d_weights = d_out @ v.swapaxes(2, 3) * kept
    d_lse = np.swapaxes(d_lse, 1, 2)[..., None] if np.ndim(d_lse) else d_lse
    centred = d_weights - (weights * d_weights).sum(axis=3, keepdims=True) + d_lse
    d_scores = weights * centred * slope * scale

    def per_key_head(x):
        return x.reshape(len(x), x.shape[1] // group, group, *x.shape[2:]).sum(axis=2)

    dk = per_key_head(d_scores.swapaxes(2, 3) @ q)
    dv = per_key_head((weights * kept).swapaxes(2, 3) @ d_out)
    results = weights * kept @ v, d_scores @ k, dk, dv, lse[..., 0]
    return [*(x.swapaxes(1, 2) for x in results), weights * centred]


def merge(outs, lses, d_out, d_lse):
    """[out, lse, the outs' gradients, the lses' gradients] of the join of several results."""
    outs, lses, d_out = float64(outs), float64(lses), float64(d_out)
    lse = np.logaddexp.reduce(lses)
    shares = np.exp(lses - np.where(np.isinf(lse), 0, lse))
    out = (shares[..., None] * outs).sum(axis=0)
    d_lses = shares * (((outs - out) * d_out).sum(axis=-1) + d_lse)
    return [out, lse, list(shares[..., None] * d_out), list(d_lses)]
