"""Tries a missing bucket, then takes a capture during an outage that never ends."""

import sys

from common import loop, make, show

from profiler import ProfilerError

try:
    make(save_path="s3://no-such-bucket/x").start()
except ProfilerError as error:
    print(error, file=sys.stderr)
with make(
    save_path="s3://bucket/job", top={"staging_path": "staging", "stop_timeout": 6, "monitor": {"enable": True}}
) as prof:
    open("outage", "w").close()
    loop(prof, 6)
show(prof)
