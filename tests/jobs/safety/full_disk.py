"""Limits the size of files so that its first export is cut short."""

import resource

from common import loop, make, show

with make(0, 300, every=400, top={"background_export": False}) as prof:
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
    loop(prof, 300)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    loop(prof, 400)
show(prof)
