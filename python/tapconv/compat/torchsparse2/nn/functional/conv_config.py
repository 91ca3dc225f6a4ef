"""The options of convolutions. Only `kmap_mode` and `downsample_mode` have an effect, since they choose the sites."""

from enum import Enum
from typing import Any


class Dataflow(Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2


class _Config(dict[str, Any]):
    """Its entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the configuration has no {name}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "_Config":
        return _Config(self)


_default = _Config(
    kmap_mode="hashmap_on_the_fly",
    downsample_mode="spconv",
    dataflow=Dataflow.ImplicitGEMM,
    ifsort=False,
    split_mask_num=1,
    split_mask_num_bwd=3,
    epsilon=0.0,
    mm_thresh=0,
    FOD_fusion=True,
)
_global: dict[str, Any] | None = None


def get_default_conv_config(conv_mode: object = None, training: bool = False) -> _Config:
    """As in torchsparse, this is no copy: changing it changes the default."""
    return _default


def get_global_conv_config() -> dict[str, Any] | None:
    return _global


def set_global_conv_config(conv_config: dict[str, Any] | None) -> None:
    global _global
    _global = conv_config


def clear_global_conv_config() -> None:
    set_global_conv_config(None)


def set_conv_mode(conv_mode: int) -> None:
    """It chooses how torchsparse's kernels sort their rows, and so has no effect."""


def site_modes(config: dict[str, Any] | None) -> tuple[str, str]:
    """The `kmap_mode` and `downsample_mode` of a layer that has this configuration of its own, or none."""
    config = config or _global or _default
    kmap_mode = config.get("kmap_mode") or _default["kmap_mode"]
    downsample_mode = config.get("downsample_mode") or _default["downsample_mode"]
    if kmap_mode not in ("hashmap_on_the_fly", "hashmap"):
        raise ValueError(f"kmap_mode must be hashmap_on_the_fly or hashmap, not {kmap_mode!r}")
    if downsample_mode not in ("spconv", "minkowski"):
        raise ValueError(f"downsample_mode must be spconv or minkowski, not {downsample_mode!r}")
    return kmap_mode, downsample_mode
