"""`python -m bench [PART ...]` prints tables, and writes them as JSON."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from tools.harness.report import Tables, markdown

_TIMED = ["fused", "sweeps", "dense", "routes", "calls", "stand_in", "masks", "blocks", "packing"]
_TIMED += ["segments", "decoding", "biases", "reorder", "selections", "tolerance", "models"]
_TIMED += ["keras_cache", "long", "sharded", "shapes", "chain", "layouts"]
PARTS = {name: f"bench.cpu.{name}" for name in _TIMED}
PARTS |= {name: f"tools.emulator.{name}" for name in ("counts", "schedule")}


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
        for title, rows in importlib.import_module(PARTS[part]).measure().items():
            print(markdown(title, rows), flush=True)
            results[title] = rows
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
