"""The limits, and checks of plain arguments."""

import numbers
import operator
import os
from typing import Any

import numpy as np
from numpy.ma import MaskedArray

BLOCK_SIZES = (8, 16, 32, 64)
FLOAT_TYPES = ("float32", "bfloat16", "float16")
MAX_LENGTH = 2**24
MAX_BLOCKS = 2**24
MAX_HEADS = 2**31 - 1
# The tables have an entry for each row and column of blocks of each head, live or not.
MAX_LINES = 2**26
ADDITIVE_MASK_ADVICE = (
    "it looks like an additive mask (0 where visible, negative where hidden); pass one that is "
    "true where visible, such as `mask == 0`"
)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    try:
        # An int may be symbolic under torch.compile, and `index` would pin its value.
        number = value if isinstance(value, int) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def finite_number(name: str, value: Any) -> float:
    """A number that stays finite in float32."""
    if isinstance(value, bool) or not isinstance(value, (int, float, np.integer, np.floating)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value) if isinstance(value, np.floating) else value
    if not -_FLOAT32_MAX <= number <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(number)


def tolerance_of(value: Any) -> float:
    """A share of the softmax weight, which stays below 1 in float32."""
    if not 0 <= finite_number("tolerance", value) < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, got {value}")
    return min(float(value), 1 - 2.0**-24)


def block_size_of(value: Any) -> int:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"block_size must be 8, 16, 32 or 64, got {value!r}")
    if value not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 8, 16, 32 or 64, got {value!r}")
    return next(size for size in BLOCK_SIZES if size == value)  # a plain int, even if traced


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def float_type(name: str, dtype: str) -> str:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")
    return dtype


def expanded(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fsdecode(path))


def printable(text: object) -> str:
    """With control characters escaped, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


class TooManyBlocks(ValueError):
    """A layout is past a limit on its live blocks."""


def too_many_blocks(got: str, advice: str = "") -> TooManyBlocks:
    return TooManyBlocks(
        f"a layout may have at most {MAX_BLOCKS:,} live blocks, got {got}; "
        f"use a larger block_size or a sparser layout{advice}"
    )


def check_live_blocks(count: int, advice: str = "") -> None:
    if count > MAX_BLOCKS:
        raise too_many_blocks(f"{count:,} or more", advice)


def check_fullest_head(heads: int, live_blocks: int) -> None:
    if heads * live_blocks > MAX_LINES:
        raise TooManyBlocks(
            f"a layout's heads times the live blocks of its fullest head may be at most "
            f"{MAX_LINES:,}, got {heads * live_blocks:,} or more"
        )


def refuse_additive(name: str, array: np.ndarray) -> None:
    """An additive mask has 0 where ours hides, so reading one would invert it."""
    if array.dtype.kind in "bu":
        return
    # `min` would let a NaN hide the negative values; bfloat16 warns on comparing a NaN.
    with np.errstate(invalid="ignore"):
        negative = np.asarray(array < 0)
    if negative.any():
        raise ValueError(f"{name} holds {array.flat[negative.argmax()]}, so {ADDITIVE_MASK_ADVICE}")


def without_numpy_masks(name: str, values: Any, hide: bool = False) -> Any:
    """Unwraps masked arrays, in lists too, since every conversion would read what they mask.

    With `hide`, for an argument in which 0 hides, a masked entry becomes 0. Else it is refused.
    """
    if isinstance(values, (list, tuple)):
        return [
            x if type(x) in (bool, int, float) else without_numpy_masks(name, x, hide)
            for x in values
        ]
    if not isinstance(values, MaskedArray):
        return values
    if not hide and np.ma.is_masked(values):
        raise ValueError(
            f"{name} must have a value everywhere, got a masked array with "
            f"{np.ma.count_masked(values):,} of {values.size:,} entries masked; "
            "say what they stand for with `.filled(value)`"
        )
    return values.filled(0)


def real_array(name: str, values: Any, hide: bool = False) -> np.ndarray:
    """Bools or real numbers from a list, or from an array or tensor of any framework.

    `hide` is that of `without_numpy_masks`.
    """
    if callable(getattr(type(values), "layout", None)):
        raise TypeError(
            f"{name} must be an array, got the pattern {values}; "
            "`pattern.layout(length)` makes its Layout"
        )
    if hasattr(values, "detach"):  # PyTorch gives NumPy no bfloat16, gradient or GPU memory
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
    values = without_numpy_masks(name, values, hide)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if not np.can_cast(array.dtype, np.longdouble):
        advice = "; NumPy saves bfloat16 as raw bytes, so convert it to float32 before saving"
        raise TypeError(
            f"{name} must hold bools or whole numbers, got type {array.dtype}"
            + (advice if array.dtype == "V2" else "")
        )
    return array


def nonzero(name: str, values: Any) -> np.ndarray:
    """Where an array of bools or whole numbers, of any type and none negative, is not 0."""
    array = real_array(name, values, hide=True)
    if array.dtype == bool:
        return array
    refuse_additive(name, array)
    if array.dtype.kind not in "iu":
        whole = np.isfinite(array) & (array == np.rint(array))
        if not whole.all():
            raise ValueError(f"{name} must hold bools or whole numbers, got {array[~whole][0]}")
    return np.asarray(array != 0)
