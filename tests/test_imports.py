"""The package's imports point one way, and are all plain statements that mypy can follow."""

import ast
import graphlib
import re

from tools.harness.processes import ROOT

PACKAGE = ROOT / "blocksparse"
LAYERS = [
    {"_kernels", "_checks", "_hooks"},
    {"_structure"},
    {"_draw"},
    {"_layout"},
    {"patterns", "_backends"},
    {"_fused", "_chain"},
    {"_stand_ins"},
    {"transformer", "_sharded", "_keras", "torch", "jax", "_measure"},
    {"keras", "_transformers"},
    {"transformers"},
    {"_plot_attention", "_pickled_names"},
    {"__init__", "_cli"},
    {"__main__"},
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_kernels.pyi"]
}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, *parts = name.split(".")
            if package == "blocksparse":
                places = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
                yield next(name for name in map(".".join, places) if name in MODULES)


def test_a_layer_imports_only_those_below_it():
    level = {name: n for n, layer in enumerate(LAYERS) for name in layer}
    for module, path in MODULES.items():
        own = module.partition(".")[0]
        for other in {name.partition(".")[0] for name in imports_of(path)} - {own}:
            assert level[other] < level[own], f"{module} imports {other}"


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(path)) for module, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_nothing_is_imported_by_a_string():
    for module, path in MODULES.items():
        assert not re.search(r"import_module|__import__", path.read_text()), module
