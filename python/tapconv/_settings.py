"""The process's settings: what a setter chose, or else what the environment says when they are first needed.

Not at import, because programs set these variables in their first lines, and other libraries read them too.
"""

import os
import warnings
from collections.abc import Mapping, Sequence

from tapconv import _core


class Setting:
    def __init__(
        self, subject: str, variables: Sequence[str], values: Sequence[str], synonyms: Mapping[str, str]
    ) -> None:
        """The first of the `variables` that is set counts, and the first of the `values` is the default."""
        self._subject = subject
        self._variables = variables
        self._values = values
        self._meanings = {**{value: value for value in values}, **synonyms}
        self._value: str | None = None

    def get(self) -> str:
        if self._value is None:
            self._value = self._from_environment()
        return self._value

    def set(self, name: str | None) -> None:
        """With None, the environment decides again."""
        if name is not None and name not in self._meanings:
            raise ValueError(f"{self._subject} must be one of {', '.join(self._values)}, not {name!r}")
        self._value = None if name is None else self._meanings[name]

    def _from_environment(self) -> str:
        for variable in self._variables:
            if not (name := os.environ.get(variable)):
                continue
            if name in self._meanings:
                return self._meanings[name]
            # No error: the value may be meant for another library.
            warnings.warn(f"tapconv ignores {variable}={name}: it knows {', '.join(self._values)}", stacklevel=2)
        return self._values[0]


conv_backend = Setting(
    "the back end",
    ["SPARSE_CONV_BACKEND"],
    ["auto", "native", "pytorch"],
    dict.fromkeys(["flex_gemm", "spconv", "torchsparse", "none"], "auto"),
)
attn_backend = Setting(
    "the attention back end",
    ["SPARSE_ATTN_BACKEND", "ATTN_BACKEND"],
    ["sdpa", "flash_attn", "flash_attn_3", "xformers"],
    dict.fromkeys(["auto", "naive", "flex_gemm_sparse_attn"], "sdpa"),
)
debug = Setting("debug", ["SPARSE_DEBUG"], ["0", "1"], {})


def set_attn_backend(name: str | None) -> None:
    """Chooses what computes attention: `sdpa`, which is PyTorch's own, `flash_attn`, `flash_attn_3` or `xformers`.

    With None, `SPARSE_ATTN_BACKEND` or else `ATTN_BACKEND` decides again.
    """
    attn_backend.set(name)


def set_debug(enabled: bool | None) -> None:
    """Whether to check coordinates despite `check=False`, and to print each device's back end and each kernel's plan.

    With None, `SPARSE_DEBUG` decides again.
    """
    debug.set(None if enabled is None else str(int(bool(enabled))))
    _core.print_plans(debug.get() == "1")
