"""Keeps a layout's tables on a GPU for as long as any queued or captured work may read them.

PyTorch reuses freed memory at once on the stream that allocated it, and a CUDA graph owns nothing
that was allocated before its capture.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

# By a table's memory, which its aliases share: the streams that are known to read it.
_readers: WeakKeyDictionary[UntypedStorage, set[int]] = WeakKeyDictionary()
# PyTorch does not say when a graph ends, so these last as long as the process.
_captured: set[UntypedStorage] = set()


def watch(tables: Iterable[Tensor]) -> None:
    """All of one layout, whose upload is complete."""
    streams = set[int]()
    for x in tables:
        _readers[x.untyped_storage()] = streams


def note_use(inputs: Mapping[str, Any], stream: torch.cuda.Stream) -> None:
    """Of the tables among a call's inputs. `stream` is the current one."""
    rows = inputs.get("rows")
    streams = None if rows is None else _readers.get(rows.untyped_storage())
    if streams is None:
        return
    is_captured = torch.cuda.is_current_stream_capturing()
    if stream.cuda_stream in streams and not is_captured:
        return
    tensors = (x for x in inputs.values() if isinstance(x, Tensor))
    tables = [x for x in tensors if x.untyped_storage() in _readers]
    if is_captured:
        _captured.update(x.untyped_storage() for x in tables)
        return
    for x in tables:
        x.record_stream(stream)  # which holds until it is freed
    streams.add(stream.cuda_stream)
