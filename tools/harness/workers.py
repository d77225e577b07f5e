"""Local processes in one `torch.distributed` group, which listen on the loopback interface only."""

import datetime
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

_PATIENCE = datetime.timedelta(seconds=300)  # with the others in a collective

# Takes a function that pickles and its arguments, and gives each worker's result.
RunOnAll = Callable[..., list[Any]]


def _serve(connection: Connection, store: str, rank: int, count: int) -> None:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", _PATIENCE, count, rank)
    while True:
        try:
            function, arguments = connection.recv()
            connection.send((function(*arguments), None))
        except EOFError:
            return
        except BaseException:  # pytest's failures are no `Exception`
            connection.send((None, f"on worker {rank}:\n{traceback.format_exc()}"))


@contextmanager
def workers(count: int) -> Iterator[RunOnAll]:
    """Each has one thread. All are forks of one process, so PyTorch is imported once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.tensor", "blocksparse.torch"])
    processes, connections = list[Any](), list[Connection]()

    def run_on_all(function: Callable[..., Any], *arguments: Any) -> list[Any]:
        for connection in connections:
            connection.send((function, arguments))
        results, errors = zip(*(connection.recv() for connection in connections), strict=True)
        if any(errors):
            raise AssertionError("\n".join(filter(None, errors)))
        return list(results)

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, f"{folder}/s", rank, count))
                process.start()
                theirs.close()
                processes.append(process)
                connections.append(ours)
            yield run_on_all
        finally:
            for process in processes:
                process.kill()
                process.join()
