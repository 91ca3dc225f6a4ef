"""FlexGEMM's settings, which programs assign. Only the first two have an effect."""

import os

DEFAULT_SPCONV_ALGORITHM: str | None = None  # None follows `ops.spconv.ALGORITHM`.
# The adapter's own: `channels_first` or `channels_last`, since FlexGEMM's revisions differ. None means the first.
SHAPE_LAYOUT: str | None = os.environ.get("TAPCONV_FLEX_GEMM_SHAPE")

AUTOSAVE_AUTOTUNE_CACHE = False
AUTOTUNE_ADAPTIVE_THRESHOLD = 1000
AUTOTUNE_CACHE_PATH = os.path.expanduser("~/.flex_gemm/autotune_cache.json")
AUTOTUNE_MODE = "never"
IS_CUDA_EXTENSION_AVAILABLE = False
SPCONV_ALLOW_TF32 = False
USE_AUTOTUNE_CACHE = False
USE_CUDA_EXTENSION = False
