"""Makes Matplotlib show a text as it was typed."""

import re
from typing import Any

# Whatever `rcParams` say: TeX would read the text, and only the parser takes the escapes off again.
OPTIONS: dict[str, Any] = {"usetex": False, "parse_math": True}
# Control characters but the newline, and what else XML or a line of text cannot hold.
_UNSHOWABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def escaped(text: str) -> str:
    """For a `Text` with `OPTIONS`. `parse_math=False` would not do: wrapping ignores it."""
    return _UNSHOWABLE.sub(lambda found: repr(found[0])[1:-1], text).replace("$", r"\$")
