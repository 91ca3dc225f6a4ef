"""Making the import paths of other libraries resolve to their adapters.

This imports the standard library only, because `tapconv exec` runs it while Python starts: see `_startup`.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_PREFIX = "tapconv.compat."
# By library, the modules that are replaced, each with everything below it.
_REPLACED = {
    "MinkowskiEngine": ("MinkowskiEngine",),
    "flash_attn": ("flash_attn",),
    "flex_gemm": ("flex_gemm",),
    "mx_driving": ("mx_driving",),
    "spconv": ("spconv", "cumm"),
    "tileops": ("tileops",),
    "torchsparse": ("torchsparse",),
    "torchsparse1": ("torchsparse",),
    "torchsparse2": ("torchsparse",),
    "xformers": ("xformers.ops.tiled_matmul",),
}
NAMES = tuple(_REPLACED)
# By adapter, what `importlib.metadata` reports. flash-attn has none: programs take that as proof of its kernels.
_RELEASES = {
    "MinkowskiEngine": "0.5.4",
    "cumm": "0.7.11",
    "spconv": "2.3.8",
    "torchsparse1": "1.4.0",
    "torchsparse2": "2.1.0",
}
_VERSIONS = "torchsparse1", "torchsparse2"
_VERSION_VARIABLE = "TAPCONV_TORCHSPARSE"


def install(*names: str) -> None:
    """Makes this process import tapconv's adapters in place of the named libraries, or of all of them.

    Call it before the libraries are first imported. An installed flash-attn is kept, and of an installed xformers only
    `tiled_matmul` is replaced. For processes that are spawned rather than forked, see `tapconv exec`.

    Args:
        names: Any of `MinkowskiEngine`, `flash_attn`, `flex_gemm`, `mx_driving`, `spconv`, `tileops`, `xformers`, and
            one of `torchsparse1`, `torchsparse2` and `torchsparse`. The last takes its version, 1 or 2, from the
            environment variable `TAPCONV_TORCHSPARSE`. The versions read coordinates differently, so none is a default.
    """
    for name in names:
        if name not in NAMES:
            raise ValueError(f"there is no adapter for {name!r}, only for {', '.join(NAMES)}")
    roots = [root for name in names or NAMES for root in _REPLACED[name]]
    version = _torchsparse_version(names) if "torchsparse" in roots else None
    # These only stand in for a library that is absent. Without a version, torchsparse's can only explain itself.
    kept = {"flash_attn"} if version or names else {"flash_attn", "torchsparse"}
    replaced = [root for root in roots if root not in kept]
    for root in replaced:
        if sys.modules.get(root) is not None and not _is_adapter(root):
            raise RuntimeError(f"{root} has already been imported: call tapconv.compat.install before that")

    if version:
        _PACKAGES["torchsparse"] = version
    _FIRST.roots.update(replaced)
    _LAST.roots.update(root.partition(".")[0] for root in roots)
    if _FIRST not in sys.meta_path:
        sys.meta_path.insert(0, _FIRST)
        sys.meta_path.append(_LAST)


def _torchsparse_version(names: Sequence[str]) -> str | None:
    """The adapter that was chosen, now or earlier."""
    chosen = {name for name in (*names, _PACKAGES.get("torchsparse")) if name in _VERSIONS}
    if len(chosen) > 1:
        raise ValueError("a process can have only one of torchsparse1 and torchsparse2")
    # Another value is refused on import, because Python would ignore an error while `tapconv exec` starts it.
    wanted = "torchsparse" + os.environ.get(_VERSION_VARIABLE, "")
    return chosen.pop() if chosen else wanted if wanted in _VERSIONS else None


def _adapter_of(name: str) -> str:
    """A module's name below `tapconv.compat`."""
    package, dot, rest = name.partition(".")
    return _PACKAGES.get(package, package) + dot + rest


class _Finder:
    """Finds and loads an adapter under a second name. Both names give the same module, and so the same classes."""

    def __init__(self) -> None:
        self.roots: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.roots:
            package = name.partition(".")[0]
            if package not in self.roots or not _is_adapter(package):
                return None
            source = Path(__file__).parent.joinpath(*_adapter_of(name).split("."))
            if not (source.is_dir() or source.with_suffix(".py").is_file()):
                raise ModuleNotFoundError(f"tapconv's adapter for {package} does not offer {name}", name=name)
        return ModuleSpec(name, self)  # type: ignore[arg-type]  # `importlib.abc.Loader` is slow to import.

    def find_distributions(self, context: Any = None) -> list[Any]:
        """For `importlib.metadata`. It answers only by name, so that no list of installed packages has an adapter."""
        wanted = (getattr(context, "name", None) or "").lower()
        releases = {root: _RELEASES.get(_adapter_of(root)) for root in self.roots if root.lower() == wanted}
        return [_distribution(root, release) for root, release in releases.items() if release and self is _FIRST]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        adapter = _PREFIX + _adapter_of(placeholder.__name__)
        if adapter == _PREFIX + "torchsparse":
            raise ImportError(
                "torchsparse 1.4 and 2.x order their coordinates differently, so tapconv must be told which one this "
                f"program is for: set {_VERSION_VARIABLE} to 1 or 2, or name torchsparse1 or torchsparse2",
                name="torchsparse",
            )
        importlib.import_module(adapter)
        # Its submodules too. Importing one later would bind it in its parent, over a function of the same name.
        for name, module in list(sys.modules.items()):
            if name == adapter or name.startswith(adapter + "."):
                alias = placeholder.__name__ + name.removeprefix(adapter)
                sys.modules[alias] = module
                _explain_missing_attributes(module, alias)


def _distribution(name: str, release: str) -> Any:
    metadata = importlib.import_module("importlib.metadata")  # It is slow to import, and the caller has done that.
    files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"}
    members = {"read_text": staticmethod(files.get), "locate_file": staticmethod(Path(__file__).parent.joinpath)}
    return type("AdapterDistribution", (metadata.Distribution,), members)()


def _explain_missing_attributes(module: ModuleType, alias: str) -> None:
    def refuse(attribute: str) -> None:
        raise AttributeError(f"tapconv's adapter for {alias.partition('.')[0]} does not offer {alias}.{attribute}")

    vars(module)["__getattr__"] = refuse


def _is_adapter(name: str) -> bool:
    return getattr(sys.modules.get(name), "__name__", "").startswith(_PREFIX)


_PACKAGES: dict[str, str] = {}  # The adapters that do not have the name of their library.
_FIRST = _Finder()  # Goes before the installed packages.
_LAST = _Finder()  # Supplies the package around a replaced module where none is installed.
