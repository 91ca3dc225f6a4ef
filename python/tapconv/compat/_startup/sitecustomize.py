"""Installs the adapters in every Python process under `tapconv exec`, which puts this folder on `PYTHONPATH`.

It imports neither tapconv nor PyTorch, since a program may set their environment variables first, or never need them.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType


def _run(spec: importlib.machinery.ModuleSpec | None) -> ModuleType | None:
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_here = Path(__file__).resolve().parent
_aliases = _run(importlib.util.spec_from_file_location("_tapconv_aliases", _here.parent / "_aliases.py"))
if _aliases is not None and (_names := os.environ.get("TAPCONV_COMPAT")) is not None:
    _aliases.install(*filter(None, _names.split(",")))

# Python runs only the first `sitecustomize` on its path, so this runs the one that it hides.
_rest = [entry for entry in sys.path if Path(entry).resolve() != _here]
_hidden = _run(importlib.machinery.PathFinder.find_spec("sitecustomize", _rest))
