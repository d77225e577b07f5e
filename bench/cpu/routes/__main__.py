"""`python -m bench.cpu.routes --features mask --routes 'TF *'` times those alone."""

import argparse
import fnmatch

from bench.cpu.routes.comparison import ROUTES, STEPS, measure
from bench.cpu.routes.features import FEATURES, SHAPES
from tools.harness.report import markdown


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu.routes")
    known = {"features": [*FEATURES], "routes": [*ROUTES], "sizes": [*SHAPES], "steps": [*STEPS]}
    for option, names in known.items():
        parser.add_argument(
            f"--{option}", nargs="+", default=["*"], metavar="GLOB", help=", ".join(names)
        )
    parser.add_argument("--no-dense", action="store_true", help="leave dense attention out")
    options, chosen = parser.parse_args(), []
    for option, names in known.items():
        globs = getattr(options, option)
        if unknown := [glob for glob in globs if not fnmatch.filter(names, glob)]:
            parser.error(f"none of the {option} matches '{unknown[0]}'")
        chosen.append([x for x in names if any(fnmatch.fnmatchcase(x, glob) for glob in globs)])
    features, routes, sizes, steps = chosen
    for title, rows in measure(features, routes, sizes, steps, not options.no_dense).items():
        print(markdown(title, rows))


if __name__ == "__main__":
    main()
