"""Steps one profiler from four threads at once."""

import threading

from common import loop, make, show

prof = make(5, 10, every=50).start()
threads = [threading.Thread(target=loop, args=(prof, 100)) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
prof.stop(), show(prof)
