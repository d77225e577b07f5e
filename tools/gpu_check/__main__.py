"""Builds, checks and times the CUDA kernels on a GPU, through PyTorch and JAX."""

import argparse
import math
import signal
import sys
from pathlib import Path

from buildtools.places import MODULE_FILE, ROOT
from tools.gpu_check.driver import has_failed, run_all
from tools.gpu_check.steps import LIMITS, STEPS, WAIT, commands
from tools.harness.report import markdown


def _lack_of_a_build() -> str | None:
    package = ROOT / "blocksparse"
    needed = package / MODULE_FILE, package / "_native" / "libkernels.a"
    if missing := [str(path) for path in needed if not path.exists()]:
        return (
            f"--no-build needs a package that was built for this Python, but there is no "
            f"{' and no '.join(missing)}. Copy the module and the folder _native from such a "
            "build, or leave out --no-build"
        )
    return None


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parts = [name for name in LIMITS if name not in STEPS]
    names = f"{', '.join(STEPS)}; or a part of one: {', '.join(parts)}"
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{names}. Default: all")
    parser.add_argument("--no-build", action="store_true", help="use the module in the package")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: build/gpu-check")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="for each command")
    parser.add_argument("--dry-run", action="store_true", help="small, on the emulator")
    options = parser.parse_intermixed_args()
    if unknown := set(options.steps) - {*STEPS, *parts}:
        parser.error(f"there is no step named {unknown.pop()}. Choose from {names}")
    if options.time_limit is not None and not 0 < options.time_limit < math.inf:
        parser.error(f"--time-limit must be positive, got {options.time_limit}")
    if options.no_build and (lack := _lack_of_a_build()):
        parser.error(lack)
    options.output = options.output or Path("build", "dry-run" if options.dry_run else "gpu-check")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder: {error}")
    return options


def main() -> None:
    options = _options()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the running command is killed too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    results = options.output.resolve() / "results.jsonl"
    chosen = {"build", *(options.steps or STEPS)}
    every = commands(results, options.dry_run, options.time_limit, not options.no_build)
    rows = run_all((x for x in every if x is WAIT or chosen & {x.step, x.name}), results)
    print(f"\n{markdown(f'The results are in {results}', rows)}")
    if failed := [row["command"] for row in rows if has_failed(row)]:
        sys.exit(f"gpu-check failed: {', '.join(failed)}")
    print(
        "gpu-check passed"
        + (", on the emulator: its times mean nothing" if options.dry_run else "")
    )


if __name__ == "__main__":
    main()
