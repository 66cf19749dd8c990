"""python -m benchmarks [NAME ...]"""

import compileall
import os
import subprocess
import sys

import profiler
from benchmarks.scoring import NAMES

os.environ.update(KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")
# As pip does on installing. The peers have their bytecode too.
compileall.compile_dir(os.path.dirname(profiler.__file__), quiet=1)
chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"No benchmark named {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
statuses = []
for name in chosen:
    print(f"\n== {name}", flush=True)
    # Its own process, so that one's heap and threads do not weigh on the next.
    statuses.append(subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]))
sys.exit(any(statuses))
