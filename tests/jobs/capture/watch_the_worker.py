"""Notes the worker's niceness and whether it loaded torch, when installed as sitecustomize."""

import json
import os
import sys

end_at_once = os._exit


def note():
    if sys.argv[0] == "-c":
        with open("seen", "w") as seen:
            json.dump([os.nice(0), "torch" in sys.modules], seen)


def note_and_end(status):
    note()
    end_at_once(status)


os._exit = note_and_end
