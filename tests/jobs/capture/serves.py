"""A server in which torch's recording thread stays, ends, or gets no more requests."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from common import make, show, wait_until_settled

from profiler.capture import window

model = torch.nn.Linear(256, 256)


def handle():
    # The request lasts until the capture has some samples, however busy the machine is.
    sampler = prof._session.driver.recorder.sampler
    samples = [sampler, *(sampling.sampler for sampling in prof._session.sampled._running)]
    counts = {sampler: len(sampler._samples.stack) for sampler in samples if sampler}
    deadline = time.monotonic() + 1
    while any(len(sampler._samples.stack) < count + 2 for sampler, count in counts.items()):
        with torch.inference_mode():
            model(torch.ones(256, 256))
        if time.monotonic() > deadline or prof._clock.step >= 10 + 10 * (len(prof.captures) - 1):
            break
    prof.step()


def on_a_new_thread():
    thread = threading.Thread(target=handle)
    thread.start()
    thread.join()


def wait_until_recorded():
    while any(capture.state == "recording" for capture in prof.captures):
        time.sleep(0.01)


pools = [ThreadPoolExecutor(1) for _ in range(3)]
window._COME_BACK_SECONDS = 0.01 if sys.argv[1] == "idle" else 600
with make(4, 10, every=10, repeat=2 if sys.argv[1] == "idle" else 1) as prof:
    if sys.argv[1] == "pool":
        for number in range(13):
            pools[number % 3].submit(handle).result()
    elif sys.argv[1] == "ends":
        for _ in range(10):
            on_a_new_thread()
    else:
        for number in range(20):
            pools[0 if number < 4 else 1 + number % 2].submit(handle).result()
            if number == 9:
                wait_until_recorded()
    wait_until_recorded()
    wait_until_settled(prof)
show(prof)
