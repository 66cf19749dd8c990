"""A server that handles requests on worker threads. Each request is a step.

    python examples/server.py configs/dynamic.yaml 8000
    while curl -s localhost:8000; do :; done
    profiler trigger profiling --steps 20 --wait

With `monitor.enable: true` in the config, `profiler status profiling` gives the requests' latency, and says what the
slow ones do.

Torch records one thread, so the model runs on a pool of long-lived threads, and step() is called there. A capture
holds the requests that one of them served.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from profiler import Profiler

model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1)).eval()
prof = Profiler(sys.argv[1])
prof.attach(model)
workers = ThreadPoolExecutor(2)


def predict():
    with prof.span("predict"), torch.inference_mode():
        score = model(torch.randn(64, 512)).mean().item()
    prof.step()
    return score


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = f"{workers.submit(predict).result()}\n".encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keep the profiler's messages readable."""


# The pool ends before the profiler, so that a thread that is recording saves its capture.
with prof, workers, ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler) as server:
    server.serve_forever()
