"""Arrays [samples, rows, heads, size] that are not contiguous. Their gaps hold NaN, or 1."""

import numpy as np

ORDERS = ("heads first", "rows first", "sliced", "unaligned", "repeated")
_REPEATED_AXES = {"q": (0,), "k": (2,), "v": (0,), "d_out": (1, 2), "bias": (0, 2)}


def shared_axes(name, order):
    """The axes of an input that have the stride 0."""
    return _REPEATED_AXES[name] if order == "repeated" else ()


def repeated(x, axes):
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))
    return np.broadcast_to(x[first].copy(), x.shape)


def stored(x, order):
    """The same values in another order."""
    axes = {"heads first": (0, 2, 1, 3), "rows first": (1, 0, 2, 3)}.get(order, (0, 1, 2, 3))
    before, after = {
        "heads first": ((0, 0, 0, 0), (0, 3, 0, 0)),  # a cache with room to grow
        "sliced": ((1, 2, 1, 8), (0, 1, 1, 8)),
        "unaligned": ((0, 0, 0, 1), (0, 0, 0, 2)),
    }.get(order, ((0, 0, 0, 0), (0, 0, 0, 0)))
    shape = np.add(x.shape, before) + after
    whole = np.full(shape[list(axes)], 1 if x.dtype.kind == "u" else np.nan, x.dtype).transpose(
        axes
    )
    part = whole[tuple(slice(start, start + n) for start, n in zip(before, x.shape, strict=True))]
    part[...] = x
    return part


def memory_of(x):
    """All elements from the first of `x` to its last, and its strides in elements."""
    strides = [step // x.itemsize for step in x.strides]
    count = 1 + sum((n - 1) * step for n, step in zip(x.shape, strides, strict=True))
    words = x.view(f"u{x.itemsize}")  # as_strided loses bfloat16
    flat = np.lib.stride_tricks.as_strided(words, [count if x.size else 0], [x.itemsize])
    return flat.view(x.dtype), strides
