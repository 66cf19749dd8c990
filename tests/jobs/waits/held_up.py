"""The main thread waits in many ways, beside threads and processes that only log. This prints who is named for each.

Every helper works until the file `done` exists, which is made once the wait has been followed.
"""

import concurrent.futures
import json
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

DONE = Path("done")
# A wait in which nobody is to be named is followed this often.
LOOKS = 20
TIMEOUT_SECONDS = 30


def work(*_):
    while not DONE.exists():
        time.sleep(0.002)


def produce(results):
    work()
    results.put(1)


def consume(results):
    work()
    results.get()


def reply(pipe):
    work()
    pipe.send(1)


def relay(source, results):
    results.put(source.get())


def log_sizes(results):
    while not DONE.exists():
        results.qsize()
        time.sleep(0.002)


def hold(lock, is_held):
    with lock:
        is_held.set()
        work()


class Trainer:
    def __init__(self):
        self.batches = queue.Queue()
        self.metrics = queue.Queue()

    def load(self):
        work()
        self.hand_on()

    def hand_on(self):
        self.batches.put(1)

    def log(self):
        work()
        self.metrics.put(1)


def started(kind, target, *arguments):
    helper = kind(target=target, args=arguments)
    helper.start()
    return helper


def thread_queue():
    results = queue.Queue()
    started(threading.Thread, log_sizes, results)
    started(threading.Thread, produce, results)
    results.get()


def full_queue():
    results = queue.Queue(1)
    results.put(1)
    started(threading.Thread, consume, results)
    results.put(1)


def simple_queue():
    results = queue.SimpleQueue()
    started(threading.Thread, log_sizes, results)
    started(threading.Thread, produce, results)
    results.get()


def attribute_queue():
    trainer = Trainer()
    started(threading.Thread, trainer.log)
    started(threading.Thread, trainer.load)
    trainer.batches.get()


def chain():
    first = queue.Queue()
    second = queue.Queue()
    started(threading.Thread, produce, first)
    started(threading.Thread, relay, first, second)
    second.get()


def only_a_logger():
    results = queue.Queue()
    started(threading.Thread, log_sizes, results)
    started(threading.Thread, Trainer().log)
    while not DONE.exists():
        try:
            results.get(timeout=0.05)
        except queue.Empty:
            continue


def joined_thread():
    started(threading.Thread, log_sizes, queue.Queue())
    started(threading.Thread, work).join()


def held_lock():
    lock = threading.Lock()
    is_held = threading.Event()
    started(threading.Thread, log_sizes, queue.Queue())
    started(threading.Thread, hold, lock, is_held)
    is_held.wait()
    with lock:
        pass


def thread_future():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        pool.submit(log_sizes, queue.Queue())
        next(concurrent.futures.as_completed([pool.submit(work)]))


def process_future():
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        pool.submit(work).result()


def process_pool():
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(work, [1])


def process_queue(method="fork"):
    context = multiprocessing.get_context(method)
    results = context.Queue()
    helpers = [started(context.Process, log_sizes, results), started(context.Process, produce, results)]
    results.get()
    for helper in helpers:
        helper.join()


def spawned_queue():
    process_queue("spawn")


def pipes(method="fork"):
    context = multiprocessing.get_context(method)
    (ours, theirs), (_, other) = context.Pipe(), context.Pipe()
    helpers = [started(context.Process, work, other), started(context.Process, reply, theirs)]
    ours.recv()
    for helper in helpers:
        helper.join()


def forkserver_pipes():
    pipes("forkserver")


def joined_process():
    started(multiprocessing.get_context("fork").Process, work).join()


def other_program():
    script = "until [ -e done ]; do sleep 0.01 >&-; done; echo"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as program:
        program.stdout.readline()


def watch(expected, seen):
    """Follow the main thread's wait until the expected helper is named, and note all names and lines on the way."""
    follower = WaitFollower()
    main = threading.main_thread().ident
    deadline = time.monotonic() + TIMEOUT_SECONDS
    looks = 0
    while time.monotonic() < deadline and (expected not in seen if expected else looks < LOOKS):
        time.sleep(0.003)
        stack = stack_of_thread(main)
        kind = read_wait(f"/proc/self/task/{os.getpid()}", stack)
        if kind is None or any(frame.function in ("started", "submit", "__init__") for frame in stack):
            continue
        looks += 1
        if found := follower.follow(main, stack, kind):
            name, holder_stack = found
            functions = [frame.function for frame in holder_stack if frame.file == __file__]
            seen.append([name, functions[0] if functions else None])
    follower.close()
    DONE.touch()


if __name__ == "__main__":
    from profiler.capture.private.threads import stack_of_thread, start_thread
    from profiler.capture.probes.helper_answers import follow_children
    from profiler.capture.probes.waited_for import WaitFollower
    from profiler.common.waits import read_wait

    follow_children()
    results = {}
    for name, expected in json.loads(sys.argv[1]).items():
        results[name] = []
        watcher = start_thread("watcher", watch, expected, results[name])
        globals()[name]()
        watcher.join()
        for thread in threading.enumerate():
            if thread is not threading.main_thread() and not thread.daemon:
                thread.join()
        DONE.unlink()
    print(json.dumps({"seen": results, "has_torch": "torch" in sys.modules}))
