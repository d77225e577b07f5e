"""The `blocksparse` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from blocksparse._cli import bench, build, info, show


def _leave(message: object, status: int) -> NoReturn:
    print(f"blocksparse: {message}", file=sys.stderr)
    sys.exit(status)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _leave(" ".join(message.split()), 2)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="blocksparse", description="Block-sparse attention kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (show, bench, info, build):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, MemoryError) as error:
        parser.error(str(error) or "out of memory")
    except (RuntimeError, ImportError) as error:
        _leave(error, 1)
