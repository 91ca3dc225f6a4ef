"""`tapconv exec`: an unedited program, with the adapters in place of the libraries that it imports."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tapconv import compat


def execute(command: Sequence[str], is_module: bool, names: Sequence[str]) -> NoReturn:
    """Becomes the program, which so has its own signals and exit status. Its children inherit the environment."""
    if not command:
        raise ValueError("exec needs a script, or a module after -m")
    startup = str(Path(compat.__file__).with_name("_startup"))
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TAPCONV_COMPAT": ",".join(names)}
    os.execve(sys.executable, [sys.executable, *(["-m"] if is_module else []), *command], environment)
