"""spconv's settings. Clients may assign any; only `SAVED_WEIGHT_LAYOUT` has an effect."""

import os

SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
SPCONV_ALLOW_TF32 = False
SPCONV_USE_DIRECT_TABLE = True
