"""The probes that tell where a server's handlers begin and end."""

import asyncio
import gc
import http.client
import queue
import sys
import threading
import types
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from time import monotonic_ns

import pytest
import torch

from profiler.capture.clock import StepClock
from profiler.capture.collectors.phases import time_forward
from profiler.capture.collectors.requests import RequestEdges
from profiler.records.journal import REQUEST_ENDS, REQUEST_INPUT
from profiler.records.monitor_record import REQUEST_SCOPES


class Job:
    def __init__(self):
        self.clock = StepClock()
        self.entries = []
        self.edges = RequestEdges(self.clock, lambda *entry: self.entries.append(entry))

    def step(self):
        self.clock.on_step(self.clock.step, threading.get_ident())
        self.clock.step += 1

    def requests(self):
        """Return the scope, the number of steps and the start of each request."""
        found = []
        for kind, name, _, _, ended_ns, duration_ns in self.entries:
            if kind == REQUEST_ENDS:
                steps, scope = divmod(name, len(REQUEST_SCOPES))
                found.append((REQUEST_SCOPES[scope], steps, ended_ns - duration_ns))
        return found


@pytest.fixture
def job():
    job = Job()
    yield job
    job.edges.close()


def test_a_work_item_with_steps_is_one_request_and_one_without_is_none(job):
    job.step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        submitted_ns = monotonic_ns()
        pool.submit(lambda: (job.step(), Future().set_result(0), job.step()))
    ((scope, steps, began_ns),) = job.requests()
    assert (scope, steps) == ("work_item", 2)
    assert began_ns >= submitted_ns


def test_a_failed_work_item_frees_its_tensors_without_a_garbage_collection(job):
    references = []

    def fail():
        tensor = torch.ones(1)
        references.append(weakref.ref(tensor))
        job.step()
        raise ValueError

    job.step()
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail)
        assert references[0]() is None
    finally:
        gc.enable()
    assert len(job.requests()) == 1


def test_a_worker_has_a_request_from_each_get_to_the_next(job):
    job.step()
    inbox = queue.Queue()
    for item in ("health check", "predict", None):
        inbox.put(item)
    while item := inbox.get():
        if item == "predict":
            job.step()
        else:
            checked_ns = monotonic_ns()
    ((scope, steps, began_ns),) = job.requests()
    assert (scope, steps) == ("queue", 1)
    assert began_ns >= checked_ns


def test_a_connection_that_is_kept_alive_has_requests_without_the_waits_between_them(job):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            job.step()
            self.send_response(204)
            self.end_headers()

    job.step()
    sent_ns = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        client = http.client.HTTPConnection("127.0.0.1", server.server_port)
        for _ in range(3):
            sent_ns.append(monotonic_ns())
            client.request("GET", "/")
            client.getresponse().read()
        client.close()
        thread.join()
    assert [request[:2] for request in job.requests()] == [("http", 1)] * 3
    assert all(request[2] >= at_ns for request, at_ns in zip(job.requests(), sent_ns, strict=True))


def test_requests_that_overlap_on_an_event_loop_keep_their_own_steps_also_on_threads(job, monkeypatch):
    class RequestResponseCycle:
        async def run_asgi(self, steps):
            for _ in range(steps):
                await asyncio.to_thread(job.step)
            return steps

    async def serve():
        return await asyncio.gather(*(RequestResponseCycle().run_asgi(steps) for steps in (3, 0, 2)))

    module = types.SimpleNamespace(RequestResponseCycle=RequestResponseCycle)
    monkeypatch.setitem(sys.modules, "uvicorn.protocols.http.h11_impl", module)
    job.step()
    assert asyncio.run(serve()) == [3, 0, 2]
    assert sorted(request[:2] for request in job.requests()) == [("event_loop", 2), ("event_loop", 3)]


def test_a_handler_that_waits_for_a_step_on_another_thread_is_a_request(job):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/predict":
                batcher = threading.Thread(target=job.step)
                batcher.start()
                batcher.join()
            self.send_response(204)
            self.end_headers()

    job.step()
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        for path in ("/health", "/predict"):
            client = http.client.HTTPConnection("127.0.0.1", server.server_port)
            client.request("GET", path)
            server.handle_request()
            client.close()
    assert [request[:2] for request in job.requests()] == [("handed_on", 1)]


def test_the_size_of_the_models_input_is_written_with_its_step(job):
    model = torch.nn.Linear(4, 1)
    undo = time_forward(model, job.clock)
    model(torch.ones(3, 4))
    undo()
    job.step()
    assert [(entry[0], entry[2], entry[5]) for entry in job.entries] == [(REQUEST_INPUT, 0, 12)]


def test_the_probes_come_with_the_first_step_and_go_with_the_first_backward_pass(job):
    original = queue.Queue.get
    job.step()
    assert queue.Queue.get is not original
    torch.ones(1, requires_grad=True).sum().backward()
    assert (queue.Queue.get, job.clock.on_step) == (original, None)
