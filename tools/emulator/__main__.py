"""`python -m tools.emulator ARGUMENT ...` runs Python with every op routed through the emulator."""

import os
import sys

from tools.emulator.build import SITE, build

# Python runs this file at start-up, so the route holds in subprocesses too.
REDIRECT = """\
import importlib.util, sys

class Redirect:
    def find_spec(self, name, path=None, target=None):
        if name == "blocksparse._kernels":
            return importlib.util.spec_from_file_location(name, {module!r})

sys.meta_path.insert(0, Redirect())
"""

module = build()
written = SITE / f"sitecustomize.{os.getpid()}"
written.write_text(REDIRECT.format(module=str(module)))
written.replace(SITE / "sitecustomize.py")  # at once, since another process may be starting
path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | {"PYTHONPATH": path})
