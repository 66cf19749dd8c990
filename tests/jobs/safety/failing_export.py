"""Has exports that fail, first in the default mode and then in strict mode."""

import sys

import torch
from common import loop, make, show

export = torch.profiler.profile.export_chrome_trace


def failing(profile, *arguments, **options):
    if profile.step_num != 5:
        raise RuntimeError("kineto broke")
    export(profile, *arguments, **options)


torch.profiler.profile.export_chrome_trace = failing
with make(1, 2, every=2, repeat=3) as prof:
    loop(prof, 8)
show(prof)
print("strict", file=sys.stderr)
with make(top={"strict": True}) as prof:
    loop(prof, 8)
