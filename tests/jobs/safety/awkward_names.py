"""Records names, paths and values that torch writes as broken JSON."""

import importlib
import os
import sys

import torch
from common import make

sys.path.insert(0, os.getcwd())
weird = importlib.import_module('we"ird')
with make(0, 1, level="level2", save_path='out/a "b" \\ 轨迹') as prof:
    for name in ('Za"b', 'f({"a": "b", "c": "d"})', 'ends"', "训练\\"):
        with torch.profiler.record_function(name) as opened:
            assert opened.name == name
            weird.call()
    with torch._C._profiler._RecordFunctionFast("keywords", [], {"k": float("inf")}):
        torch.autograd._add_metadata_json("note", '"un"balanced"')
    prof.step()
