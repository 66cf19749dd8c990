"""Steps and stops from threads other than the one that records."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from common import loop, make, show


def on_thread(action):
    thread = threading.Thread(target=action)
    thread.start(), thread.join()


prof = make().start()  # steps on a thread of their own
on_thread(lambda: loop(prof, 8)), prof.stop()
prof.start()  # the recording thread ends inside the window
on_thread(lambda: loop(prof, 3)), prof.stop()
prof.start()  # another thread steps past the end
loop(prof, 3), on_thread(lambda: loop(prof, 5)), loop(prof, 1), prof.stop()
prof.start()  # another thread stops
loop(prof, 3), on_thread(prof.stop), loop(prof, 1)
with ThreadPoolExecutor(1) as pool:  # the recording thread is idle at stop()
    prof.start(), pool.submit(loop, prof, 3).result(), prof.stop()
show(prof)

prof.start()  # the recording thread never comes back
inside = threading.Event()
threading.Thread(target=lambda: (loop(prof, 3), inside.set(), time.sleep(999)), daemon=True).start()
inside.wait()
sys.exit(3)
