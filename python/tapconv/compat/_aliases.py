"""Making the import paths of other libraries resolve to their adapters.

This imports the standard library only, because `tapconv exec` runs it while Python starts: see `_startup`.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_PREFIX = "tapconv.compat."
# By library, the modules that are replaced, each with everything below it.
_REPLACED = {
    "flex_gemm": ("flex_gemm",),
    "mx_driving": ("mx_driving",),
    "spconv": ("spconv", "cumm"),
    "tileops": ("tileops",),
    "xformers": ("xformers.ops.tiled_matmul",),
}
NAMES = tuple(_REPLACED)


def install(*names: str) -> None:
    """Makes this process import tapconv's adapters in place of the named libraries, or of all of them.

    Call it before the libraries are first imported. Of an installed xformers, only `tiled_matmul` is replaced. For
    processes that are spawned rather than forked, see `tapconv exec`.

    Args:
        names: Any of `flex_gemm`, `mx_driving`, `spconv`, `tileops` and `xformers`.
    """
    for name in names:
        if name not in NAMES:
            raise ValueError(f"there is no adapter for {name!r}, only for {', '.join(NAMES)}")
    roots = [root for name in names or NAMES for root in _REPLACED[name]]
    for root in roots:
        if sys.modules.get(root) is not None and not _is_adapter(root):
            raise RuntimeError(f"{root} has already been imported: call tapconv.compat.install before that")

    _FIRST.roots.update(roots)
    _LAST.roots.update(root.partition(".")[0] for root in roots)
    if _FIRST not in sys.meta_path:
        sys.meta_path.insert(0, _FIRST)
        sys.meta_path.append(_LAST)


class _Finder:
    """Finds and loads an adapter under a second name. Both names give the same module, and so the same classes."""

    def __init__(self) -> None:
        self.roots: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.roots:
            package = name.partition(".")[0]
            if package not in self.roots or not _is_adapter(package):
                return None
            source = Path(__file__).parent.joinpath(*name.split("."))
            if not (source.is_dir() or source.with_suffix(".py").is_file()):
                raise ModuleNotFoundError(f"tapconv's adapter for {package} does not offer {name}", name=name)
        return ModuleSpec(name, self)  # type: ignore[arg-type]  # `importlib.abc.Loader` is slow to import.

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        adapter = _PREFIX + placeholder.__name__
        importlib.import_module(adapter)
        # Its submodules too. Importing one later would bind it in its parent, over a function of the same name.
        for name, module in list(sys.modules.items()):
            if name == adapter or name.startswith(adapter + "."):
                alias = name.removeprefix(_PREFIX)
                sys.modules[alias] = module
                _explain_missing_attributes(module, alias)


def _explain_missing_attributes(module: ModuleType, alias: str) -> None:
    def refuse(attribute: str) -> None:
        raise AttributeError(f"tapconv's adapter for {alias.partition('.')[0]} does not offer {alias}.{attribute}")

    vars(module)["__getattr__"] = refuse


def _is_adapter(name: str) -> bool:
    return getattr(sys.modules.get(name), "__name__", "").startswith(_PREFIX)


_FIRST = _Finder()  # Goes before the installed packages.
_LAST = _Finder()  # Supplies the package around a replaced module where none is installed.
