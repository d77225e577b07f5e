"""Runs commands one after another or side by side, and records how each ended."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from tools.gpu_check import limited
from tools.gpu_check.steps import WAIT, Command
from tools.harness.journal import record
from tools.harness.report import Row

_UNFINISHED = "unfinished"


def has_failed(row: Row) -> bool:
    return row["status"] not in (limited.PASSED, limited.SKIPPED, _UNFINISHED)


def _finish(running: limited.Running, results: Path) -> Row:
    running.wait()
    command = running.command
    row = {"step": command.step, "command": command.name, "status": running.status}
    if command.optional and has_failed(row):
        row["status"] = _UNFINISHED
    row["seconds"] = round(running.seconds)
    record(results, {"table": "steps", **row})
    return row


def run_all(commands: Iterable[Command | None], results: Path) -> list[Row]:
    """Goes on after a failure, unless it is the build's."""
    rows: list[Row] = []
    started: list[limited.Running] = []

    def finish_last() -> None:
        rows.append(_finish(started[-1], results))
        started.pop()

    try:
        for command in itertools.chain(commands, [WAIT]):
            if command is WAIT:
                while started:
                    finish_last()
                continue
            started.append(limited.Running(command, results.with_name("log.txt")))
            if not command.beside:
                finish_last()
                if command.step == "build" and has_failed(rows[-1]):
                    break
    finally:
        for running in started:
            running.kill()
    return rows
