"""Element masks as words: a block is [b] words, one for each query, with bit c for key column c."""

import numpy as np

_BITS_IN_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(1, np.uint8)


def word_type(block_size: int) -> np.dtype:
    return np.dtype(f"<u{block_size // 8}")


def pack(visible: np.ndarray) -> np.ndarray:
    """bool [..., b] to words [...]."""
    packed = np.packbits(
        visible, axis=None, bitorder="little"
    )  # far faster than along a short axis
    return packed.view(word_type(visible.shape[-1])).reshape(visible.shape[:-1])


def as_bytes(words: np.ndarray) -> np.ndarray:
    """Words [...] to uint8 [..., b / 8]."""
    return np.ascontiguousarray(words)[..., None].view(np.uint8)


def unpack(words: np.ndarray) -> np.ndarray:
    """Words [...] to bool [..., b]."""
    return np.unpackbits(as_bytes(words), axis=-1, bitorder="little").view(bool)


def count(words: np.ndarray) -> np.ndarray:
    """The number of set bits in each block of words [..., b]."""
    return _BITS_IN_BYTE[as_bytes(words)].sum((-1, -2), np.int64)


def first(bits: np.ndarray, block_size: int) -> np.ndarray:
    """Words whose first `bits` bits are set. Any count is clamped to the word."""
    words = np.array([2**n - 1 for n in range(block_size + 1)], word_type(block_size))
    return words.take(bits, mode="clip")


def distinct(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct blocks of words [n, b], in a fixed order, and which of them each block is."""
    size = words.shape[1]
    records = np.ascontiguousarray(words).view(f"V{size * words.itemsize}")[:, 0]
    unique, inverse = np.unique(records, return_inverse=True)
    return unique.view(words.dtype).reshape(-1, size), inverse
