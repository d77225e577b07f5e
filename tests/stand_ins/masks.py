"""What the tests of both stand-ins share."""

import numpy as np

ERRORS = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.5e-2}


def patchy(shape, seed=0):
    """Squares that are hidden, shown or ragged, and a query that sees nothing."""
    random, full = np.random.default_rng(seed), (1, 1, *shape)[-max(2, len(shape)) :]
    kinds = random.integers(0, 3, (*full[:-2], *(-(-n // 32) for n in full[-2:])))
    kinds = kinds.repeat(32, -1).repeat(32, -2)[..., : full[-2], : full[-1]]
    mask = (kinds == 1) | ((kinds == 2) & (random.random(full) < 0.5))
    mask[..., 2:3, :] = False
    return mask.reshape(shape)


def assert_close(got, want, error):
    """In relative L2 error. Inputs are of size 1, so a gradient that cancels counts as that."""
    for own, exact in zip(got, want, strict=True):
        assert own.shape == exact.shape
        assert np.linalg.norm(own - exact) <= error * max(np.linalg.norm(exact), exact.size**0.5)
