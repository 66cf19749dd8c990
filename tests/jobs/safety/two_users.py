"""Two Unix users start jobs in one folder that all may write to. Needs root, to become them."""

import os
import tempfile

from profiler import Profiler


def start(path):
    Profiler({"strict": True, "monitor": {"enable": True}, "static_param": {"save_path": path}}).start().stop()


start("first")  # All imports, while this user can still read them.
os.umask(0o022)
os.environ.update(SLURM_PROCID="0", SLURM_NTASKS="2")
with tempfile.TemporaryDirectory(dir="/tmp") as team:
    tempfile.tempdir = team
    os.mkdir(f"{team}/out")
    os.chmod(team, 0o1777), os.chmod(f"{team}/out", 0o1777)
    for user in (61001, 61002):
        os.seteuid(user)
        start(f"{team}/out")
        os.seteuid(0)
    print(len(os.listdir(f"{team}/out/monitor")))
