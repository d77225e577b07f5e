"""A layer's pattern or layout, and its form in a Keras config, which is a stored format."""

import base64
import functools
import io
import weakref
from typing import Any

from blocksparse import patterns
from blocksparse._checks import MAX_LENGTH, block_size_of, whole_number
from blocksparse._layout import Layout, files
from blocksparse.patterns._parser import MAX_CHARACTERS
from blocksparse.patterns._pattern import Pattern

_DEFAULT_BLOCK_SIZE = 64
_FILE = "layout_file"  # the key of a layout file in base64, which has its own version
# The layers of a model mostly share one.
_layouts: weakref.WeakValueDictionary[tuple[Any, ...], Layout] = weakref.WeakValueDictionary()


def _check_block_size(layout: Layout, block_size: int | None) -> None:
    if block_size is not None and block_size_of(block_size) != layout.block_size:
        raise ValueError(
            f"block_size must be None or the Layout's {layout.block_size}, got {block_size}"
        )


def resolve(
    pattern: Any, block_size: int | None, max_length: int | None, reorder: bool = False
) -> tuple[Layout, str | None]:
    """The layout, and the text that makes it again, if there is one."""
    if isinstance(pattern, dict) and _FILE in pattern:
        pattern = Layout._of(*files.read(io.BytesIO(base64.b64decode(pattern[_FILE])), None))
    if isinstance(pattern, Layout):
        _check_block_size(pattern, block_size)
        if reorder:
            raise ValueError("reorder is for a pattern; make a Layout with reorder=True itself")
        if max_length is not None:
            whole_number("max_length", max_length, 1, pattern.shape[2])
        return pattern, None
    block_size = block_size_of(_DEFAULT_BLOCK_SIZE if block_size is None else block_size)
    pattern = patterns.parse(pattern) if isinstance(pattern, str) else pattern
    if not isinstance(pattern, Pattern):
        raise TypeError(
            f"pattern must be a pattern, its text or a Layout, got {type(pattern).__name__}"
        )
    if max_length is None:
        raise ValueError("max_length is required with a pattern: the longest input it will serve")
    length, text = whole_number("max_length", max_length, 1, MAX_LENGTH), str(pattern)
    build = functools.partial(pattern.layout, length, block_size=block_size, reorder=reorder)
    if not pattern._has_text or len(text) > MAX_CHARACTERS:
        return build(), None
    key = text, length, block_size, reorder
    _layouts[key] = layout = _layouts.get(key) or build()
    return layout, text


def config_of(layout: Layout, text: str | None) -> str | dict[str, str]:
    if text is not None:
        return text
    file = io.BytesIO()
    files.write(file, layout._contents)
    return {_FILE: base64.b64encode(file.getvalue()).decode()}
