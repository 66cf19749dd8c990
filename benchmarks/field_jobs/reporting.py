"""How a workload tells the benchmark what it did. Its one argument is the seed.

With FIELD_PROGRESS set, a thread also keeps that file up to date with how far the loop has come.
"""

import contextlib
import hashlib
import json
import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy
import torch

SEED = int(sys.argv[1])
IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"
_PROGRESS_SECONDS = 0.01
_loop = {}

random.seed(SEED)
numpy.random.seed(SEED)
torch.manual_seed(SEED)


@contextlib.contextmanager
def loop(progress):
    """`progress` gives the share of the work that is done. Only the lines from here on are set against py-spy's."""
    # This generator's caller is contextlib, and the script is the caller of that.
    _loop["first_line"] = sys._getframe(2).f_lineno
    if IS_FIRST_RANK and "FIELD_PROGRESS" in os.environ:
        threading.Thread(target=_show_progress, args=(progress,), daemon=True).start()
    began = time.perf_counter()
    yield
    _loop["seconds"] = time.perf_counter() - began


def report(results, **steps):
    """`results` are tensors or arrays. Each count in `steps` is one that the library's users might call its steps."""
    digest = hashlib.sha256()
    for result in results:
        digest.update(torch.as_tensor(result).detach().double().contiguous().numpy().tobytes())
    if IS_FIRST_RANK:
        Path("outcome.json").write_text(json.dumps({"results": digest.hexdigest(), "steps": steps, **_loop}))


def _show_progress(progress):
    file = os.open(os.environ["FIELD_PROGRESS"], os.O_WRONLY)
    while True:
        share = 1 if "seconds" in _loop else min(progress(), 0.999)
        os.pwrite(file, f"{share:.4f}".encode(), 0)
        time.sleep(_PROGRESS_SECONDS)
