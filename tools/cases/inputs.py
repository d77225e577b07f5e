"""Seeded random masks and tensors."""

import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16")
import numpy as np

BLOCK_SIZES = (8, 16, 32, 64)
TYPES = ("float32", "bfloat16", "float16")


def normal(seed, *shapes, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def random_mask(seed, heads, q_len, k_len, block_size, density=0.6):
    """bool [heads, q_len, k_len] with dead, full and partial blocks, and blind queries."""
    rng = np.random.default_rng(seed)

    def blocks(share):
        coarse = rng.random((heads, -(-q_len // block_size), -(-k_len // block_size))) < share
        return coarse.repeat(block_size, 1).repeat(block_size, 2)[:, :q_len, :k_len]

    partial = (rng.random((heads, q_len, k_len)) < 0.5) & (rng.random((heads, q_len, 1)) < 0.8)
    return blocks(density) & (blocks(0.5) | partial)
