"""`python -m bench [PART ...]` prints tables, and writes them as JSON."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from bench.report import Tables, markdown

PARTS = ["layouts", "chain", "fused", "shapes", "long", "sweeps"]
PARTS += ["causal", "blocks", "packing", "decoding", "biases", "reorder", "selections"]
PARTS += ["models", "keras_cache", "counts", "schedule"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results: Tables = {}
    for part in options.parts or PARTS:
        print(f"Measuring {part}, which may take some minutes.", file=sys.stderr)
        for title, rows in importlib.import_module(f"bench.{part}").measure().items():
            print(markdown(title, rows), flush=True)
            results[title] = rows
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
