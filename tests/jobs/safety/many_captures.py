"""Takes 200 captures and checks that its memory stays flat."""

import glob

import psutil
from common import loop, make, show, wait_until_settled, work

sizes = []
with make(0, 1, every=2, repeat=200, top={"keep_last": 3}) as prof:
    for capture in range(200):
        for _ in range(30):
            work()
        loop(prof, 2)
        sizes.append(psutil.Process().memory_info().rss)
        if capture == 0:
            wait_until_settled(prof)
            open(glob.glob("out/2*")[0] + "/notes.txt", "w").close()
assert sizes[-1] - sizes[20] < 10e6, sizes[20::20]
show(prof)
