"""Its handler of SIGCHLD raises in the middle of stop(), as torch's does when a DataLoader worker has died."""

import signal
import sys

from common import loop, make, show


def on_child_signal(*_):
    raise ChildProcessError


def send_signal(frame, event, _):
    if event == "call" and frame.f_code.co_name == "end_monitor":
        signal.raise_signal(signal.SIGCHLD)


signal.signal(signal.SIGCHLD, on_child_signal)
prof = make(0, 2, top={"monitor": {"enable": True}}).start()
loop(prof, 3)
sys.setprofile(send_signal)
try:
    prof.stop()
except ChildProcessError:
    show(prof)
assert signal.getsignal(signal.SIGCHLD) is on_child_signal
