"""A server whose threads end with their requests, and then a loop whose work is all on another thread."""

import threading

from common import make, show, work


def on_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


with make() as prof:
    for _ in range(8):
        on_a_thread(lambda: (work(), prof.step()))
show(prof)
assert prof._session.ledger.last_error is None, prof._session.ledger.last_error
with make() as other:
    for _ in range(8):
        on_a_thread(work)
        other.step()
