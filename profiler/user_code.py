"""Whether a source file is the user's own. Findings and slow steps point at such files."""

import functools
import os
import re
import sys

OUR_FOLDER = os.path.dirname(__file__) + os.sep
_INSTALLED = re.compile(r"<frozen|.*(-packages|/lib(64)?/python3\.\d+t?|/profiler/capture)/")
_KNOWN_LIBRARIES = {"torch", "profiler", "numpy", *sys.stdlib_module_names}


@functools.lru_cache(maxsize=4096)
def is_user_code(path: str) -> bool:
    """`path` is a running frame's file, or one from a trace, where torch has cut off its entry of `sys.path`."""
    if _INSTALLED.match(path) or path.startswith(OUR_FOLDER):
        return False
    return os.path.isabs(path) or path.partition("/")[0].removesuffix(".py") not in _KNOWN_LIBRARIES
