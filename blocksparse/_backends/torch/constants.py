"""A layout's tables as real tensors, made once for each device, whatever is tracing."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from blocksparse._backends.interface import Tables
from blocksparse._backends.torch import calls, lifetimes, private, tracers
from blocksparse._layout.layout import BY_KEY, Layout

_CU_STREAM_CAPTURE_MODE_RELAXED = 2


def _on_new_thread(make: Callable[[], list[torch.Tensor]], capturing: bool) -> list[torch.Tensor]:
    """Tracers, transforms and the stream being captured all belong to a thread."""
    outcome: Future[list[torch.Tensor]] = Future()

    def work() -> None:
        try:
            if capturing:  # which otherwise forbids every thread to allocate or wait
                mode = ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED)
                ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            outcome.set_result(make())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work).start()
    return outcome.result()


def _make(key: str, tables: Tables, device: torch.device) -> list[torch.Tensor]:
    # Older versions of `torch.export.save` cannot write uint32.
    arrays = [x.view("int32") if x.dtype == "uint32" else x for x in tables(BY_KEY[key]).values()]
    if device.type == "cuda" and not torch.cuda.is_available():  # only a fake tensor is there
        device = torch.device("cpu")

    def copy() -> list[torch.Tensor]:
        with torch.inference_mode(False):  # or a later training step could not keep them
            tensors = [calls.from_numpy(x, device) for x in arrays]  # which waits for each copy
        lifetimes.watch(tensors)
        return tensors

    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return _on_new_thread(copy, capturing) if capturing or tracers.any_active() else copy()


# `torch.compile` runs these while it traces, and takes only plain values as their arguments.
# It compiles again when one of those changes, and layouts that are equal and in the same order have
# the same key.
@private.when_compiler_loads(torch.compiler.assume_constant_result)
def derived(key: str, make: Callable[[Layout], Any]) -> Any:
    layout = BY_KEY[key]
    return layout._once(make, lambda: make(layout))


@private.when_compiler_loads(torch.compiler.assume_constant_result)
def table_names(key: str, tables: Tables) -> str:
    return " ".join(tables(BY_KEY[key]))


@private.when_compiler_loads(torch.compiler.assume_constant_result)
def table_tensors(key: str, tables: Tables, device: torch.device) -> list[torch.Tensor]:
    return BY_KEY[key]._once(("torch", tables, device), lambda: _make(key, tables, device))
