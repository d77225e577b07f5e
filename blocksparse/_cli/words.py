"""Quantities as the commands print them."""

import math


def in_bytes(count: float) -> str:
    power = min(5, int(math.log10(max(count, 1)) + 3e-4) // 3)
    return f"{count / 1000**power:.3g} {' kMGTP'[power].strip()}B"
