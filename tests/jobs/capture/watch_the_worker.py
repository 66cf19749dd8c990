"""Notes the worker's niceness and whether it loaded torch, when installed as sitecustomize."""

import atexit
import json
import os
import sys


@atexit.register
def note():
    if sys.argv[0] == "-c":
        with open("seen", "w") as seen:
            json.dump([os.nice(0), "torch" in sys.modules], seen)
