"""Runs measurements in a second process, so that an error, a crash or a hang costs only one."""

import math
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from tools.harness.report import Row

OK, WRONG, NOT_REACHED, TIMED_OUT = "ok", "wrong", "not reached", "timed out"
_START_SECONDS = 300  # a framework's first import from a cold disk can take minutes


class Cell(NamedTuple):
    labels: Row
    measure: Callable[[], Row]  # must be picklable
    seconds: float  # its limit, which leaves out the start of a new process
    family: str = ""  # once a cell has hung, the others of its family go last
    is_needless: Callable[[Sequence[Row]], bool] = lambda rows_so_far: False


def _reason(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def checked(check: Callable[[], float | None]) -> Row:
    """The error that `check` finds, or its objection, for a row that keeps its times either way."""
    try:
        return {} if (size := check()) is None else {"error": size}
    except AssertionError as error:
        return {"status": WRONG, "reason": _reason(error)}


def _serve(connection: Connection, sample: Callable[[], Row]) -> None:
    """`sample` is never called. Unpickling it has imported what the cells need."""
    connection.send({"status": OK})
    while True:
        try:
            measure = connection.recv()
        except EOFError:
            return
        try:
            connection.send({"status": OK, **measure()})
        except Exception as error:
            traceback.print_exc(limit=-3)
            connection.send({"status": "failed", "reason": _reason(error)})


class _Worker:
    def __init__(self, sample: Callable[[], Row]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, sample))
        self._process.start()
        self._start: Row | None = None
        theirs.close()

    def _answer(self, seconds: float, deadline: float) -> Row:
        left = max(deadline - time.monotonic(), 0)
        if self._connection.poll(min(seconds, left)):
            return self._connection.recv()
        if left < seconds:
            return {"status": NOT_REACHED}
        return {"status": TIMED_OUT, "reason": f"no result in {seconds:.0f} s"}

    def ask(self, cell: Cell, deadline: float) -> Row:
        try:
            self._start = self._start or self._answer(_START_SECONDS, deadline)
            if self._start["status"] != OK:
                return self._start
            self._connection.send(cell.measure)
            return self._answer(cell.seconds, deadline)
        except (EOFError, ConnectionError):
            self._process.join(5)
            return {"status": "crashed", "reason": f"exit status {self._process.exitcode}"}

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)  # a process that is stuck in the driver may never end


def measure_cells(cells: Iterable[Cell], seconds: float = math.inf) -> Iterator[Row]:
    """A row with a `status` for each needed cell, also for those that there is no time for."""
    waiting, deadline = list(cells), time.monotonic() + seconds
    workers, rows = list[_Worker](), list[Row]()
    try:
        while waiting:
            cell = waiting.pop(0)
            if cell.is_needless(rows):
                continue
            if time.monotonic() >= deadline:
                yield {**cell.labels, "status": NOT_REACHED}
                continue
            # The second is a spare, so that no time goes to imports after a failure.
            workers += [_Worker(cell.measure) for _ in range(2 - len(workers))]
            rows.append({**cell.labels, **workers[0].ask(cell, deadline)})
            yield rows[-1]
            if rows[-1]["status"] not in (OK, WRONG):
                workers.pop(0).stop()  # a CUDA error would fail all that follows in its process
            if rows[-1]["status"] == TIMED_OUT and cell.family:
                waiting.sort(key=lambda other: other.family == cell.family)
    finally:
        for worker in workers:
            worker.stop()
