"""Imports point one way, and no module imports itself through others."""

import ast
import graphlib
from pathlib import Path

import tapconv

ROOT = Path(tapconv.__file__).parent
# From the top down. A module may import those of its own layer and of any below.
LAYERS = [
    {"cli"},
    {"_testing", "__init__"},
    {"_network"},
    {"compat", "scans"},
    {"_graph"},
    {"nn"},
    {"functional"},
    {"_tensor", "_sites", "_holder", "_unfinished", "_layouts", "_tap_order"},
    {"_ops"},
    {"_backends"},
    {"_arguments", "_grid", "_settings", "_tracing"},
    {"_core"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def module_of(parts):
    """The file that `tapconv.a.b` is, or lies in, as a path below the package and without its suffix."""
    if parts[:1] == ["_core"]:
        return "_core"
    for candidate in "/".join(parts), "/".join([*parts, "__init__"]):
        if (ROOT / f"{candidate}.py").is_file():
            return candidate
    return module_of(parts[:-1])


def imports_of(path):
    """Those within functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (module_of(parts[1:]) for parts in names if parts[0] == "tapconv")


IMPORTS = {path.relative_to(ROOT).with_suffix("").as_posix(): set(imports_of(path)) for path in ROOT.rglob("*.py")}


def test_imports_point_downwards():
    def depth(module):
        return DEPTHS[module.partition("/")[0]]

    assert len(IMPORTS) > 100
    assert [
        (module, other) for module, others in IMPORTS.items() for other in others if depth(other) < depth(module)
    ] == []


def test_there_is_no_cycle():
    graphlib.TopologicalSorter({module: others - {module} for module, others in IMPORTS.items()}).prepare()
