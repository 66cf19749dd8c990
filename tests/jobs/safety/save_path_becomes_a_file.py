"""Replaces its output folder with a file after the profiler starts."""

import os

from common import loop, make, show

with make() as prof:
    os.rmdir("out"), open("out", "w").close()
    loop(prof, 6)
show(prof)
