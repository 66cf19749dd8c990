"""Gets SIGTERM inside a window while it has a handler of its own."""

import signal
import sys

from common import loop, make, show, wait_until_settled, work


def mine(*_):
    print("mine ran", flush=True)


signal.signal(signal.SIGTERM, mine)
with make(2, 5, every=5) as prof:
    loop(prof, 3)
    signal.raise_signal(signal.SIGTERM)
    loop(prof, 7)
    # Ours stays in front until the export is over, and the first step after that takes it off.
    wait_until_settled(prof)
    loop(prof, 1)
    assert signal.getsignal(signal.SIGTERM) is mine
show(prof)

# One that is installed inside a window finds what it would have found.
signal.signal(signal.SIGTERM, signal.SIG_DFL)
with make(0, 5) as prof:
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)) is signal.SIG_DFL
    work()
    signal.raise_signal(signal.SIGTERM)
