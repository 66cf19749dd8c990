"""The process in which a benchmark's trials run, one after the other: python -m benchmarks.running.lane MODULE

It reads a kind, a seed and a folder from each line of its input, and answers with the trial's values.
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path


def main(module):
    # The trials and their jobs get neither pipe, so that they can print and read what they like.
    with open(os.dup(0)) as requests, open(os.dup(1), "w", buffering=1) as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        benchmark = importlib.import_module(module)
        for request in requests:
            kind, seed, folder = json.loads(request)
            os.chdir(folder)
            try:
                values = {"broke": False, **benchmark.trial(kind, seed, Path(folder))}
            except Exception as error:
                traceback.print_exc()
                values = {"broke": True, "miss": f"{type(error).__name__}: {error}"}
            print(json.dumps(values, default=lambda number: number.item()), file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
