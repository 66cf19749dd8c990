"""Uploads three captures, and starts an outage after the first."""

import time

from common import loop, make, show

top = {"staging_path": "staging", "keep_last": 2, "monitor": {"enable": True}}
with make(1, 2, every=3, repeat=3, save_path="s3://bucket/job", analyse_flag=True, top=top) as prof:
    loop(prof, 3)
    while prof.captures[0].state != "published":
        time.sleep(0.01)
    open("outage", "w").close()
    loop(prof, 6)
show(prof)
