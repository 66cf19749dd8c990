"""Under a profile function, as in a capture with stacks, the main thread is asked again while it answers."""

import sys
import threading

from profiler.capture.private.threads import call_on_main_thread

answered = threading.Event()


def answer():
    (asker := threading.Thread(target=call_on_main_thread, args=(print,))).start()
    asker.join(), answered.set()


sys.setprofile(lambda *_: None)
call_on_main_thread(answer)
while not answered.wait(0.01):
    pass
print("went on")
