"""A server's requests, on a fake clock: their latency, and what the slow ones do."""

import pytest
from fake_job import FakeJob
from prometheus_client import generate_latest

from profiler.analysis.loading.job_status import JobStatus
from profiler.common.stacks import Location
from profiler.records import journal
from profiler.records.capture_notes import NO_STACK, Samples, ThreadSample
from profiler.records.journal_notes import LineSamples
from profiler.records.monitor_record import REQUEST_SCOPES, read_monitor_record
from profiler.records.stack_times import StackTree
from profiler.report.prometheus import registry_of

MS = 1_000_000
SAMPLE_INTERVAL_NS = 7 * MS
PREDICT = Location("/project/serve.py", 20, "predict")
REFILL = Location("/project/serve.py", 12, "refill")
LOCK = Location("/project/serve.py", 30, "handle")
BACKGROUND_THREAD = 99


class Server(FakeJob):
    """Takes requests with their times, and then plays them to the watcher."""

    def __init__(self, scope="work_item", is_sampled=True, **monitor):
        super().__init__(**monitor)
        self.scope = scope
        self.sampled_until_ns = self.now
        self.is_sampled = is_sampled
        self.requests = []
        self.work = []
        """The start, the end, the thread, the line and the state of each piece of work."""

    def request(self, at_ms, thread, *parts, size=0, gc_ms=0):
        """Each part is a line with its milliseconds, and perhaps a state."""
        began_ns = self.now + round(at_ms * MS)
        ended_ns = began_ns
        for line, milliseconds, *state in parts:
            self.work.append((ended_ns, ended_ns + milliseconds * MS, thread, line, *(state or ["operators"])))
            ended_ns += milliseconds * MS
        self.requests.append((ended_ns, began_ns, thread, size, gc_ms * MS))

    def background(self, at_ms, milliseconds, line):
        began_ns = self.now + at_ms * MS
        self.work.append((began_ns, began_ns + milliseconds * MS, BACKGROUND_THREAD, line, "python"))

    def play(self, restarts_at=None):
        for step, (ended_ns, began_ns, thread, size, gc_ns) in enumerate(sorted(self.requests)):
            while self._next_look_ns < ended_ns:
                self._sample_until(self._next_look_ns)
                self._next_look_ns += int(self.watcher.look(self.now) * 1e9)
            self.now = ended_ns
            self._write_request(step, thread, began_ns, size, gc_ns)
            if step == restarts_at:
                self.start_watcher()
        self._sample_until(self.now)
        return self.end()

    def _write_request(self, step, thread, began_ns, size, gc_ns):
        write = self.journal.write
        if self.scope == "model":
            write(journal.PHASE_BEGINS, journal.FORWARD, step, thread, began_ns, 0)
            write(journal.PHASE_ENDS, journal.FORWARD, step, thread, self.now, 0)
        if self.scope == "span":
            write(journal.TIMER, self.journal.number_of("span/predict"), step, thread, self.now, self.now - began_ns)
        if gc_ns:
            write(journal.TIMER, journal.GC, step, thread, self.now, gc_ns)
        self.journal.slots[journal.STEP] = step + 1
        self.journal.slots[journal.STEP_BEGAN] = self.now
        write(journal.STEP_BEGINS, 0, step + 1, thread, self.now, 0)
        write(journal.REQUEST_INPUT, 0, step, thread, 0, size)
        if self.scope == "work_item":
            name = len(REQUEST_SCOPES) + REQUEST_SCOPES.index(self.scope)
            write(journal.REQUEST_ENDS, name, step, thread, self.now, self.now - began_ns)

    def _sample_until(self, end_ns):
        start_ns = self.sampled_until_ns
        tree = StackTree()
        samples = Samples()
        self.work = [work for work in self.work if work[1] > start_ns]
        begun = [work for work in self.work if work[0] < end_ns]
        times_ns = range(start_ns - start_ns % SAMPLE_INTERVAL_NS + SAMPLE_INTERVAL_NS, end_ns + 1, SAMPLE_INTERVAL_NS)
        for time_ns in times_ns if self.is_sampled else ():
            index = len(samples.stack)
            for began_ns, ended_ns, thread, line, state in begun:
                if began_ns <= time_ns < ended_ns:
                    samples.other_threads.append(ThreadSample(index, thread, "worker", tree.add([line]), state, 0))
            samples.after_ns.append(time_ns - start_ns)
            samples.weight_ns.append(SAMPLE_INTERVAL_NS)
            samples.stack.append(NO_STACK)
            samples.thread.append(0)
            samples.state.append("other")
            samples.kernel_share.append(0)
        samples.stacks = tree.stored([])
        self.journal.add_note(LineSamples(start_ns, samples))
        self.sampled_until_ns = end_ns
        self.now = end_ns


def with_every_25th(server, *slow_parts, **slow_options):
    """Serve 250 requests of 10 ms, 150 ms apart, on three threads."""
    for number in range(250):
        if number % 25 == 24:
            server.request(150 * number, 2 + number % 3, *slow_parts, **{"size": 100, **slow_options})
        else:
            server.request(150 * number, 2 + number % 3, (PREDICT, 10), size=100)
    return server


@pytest.mark.parametrize("scope", ["work_item", "span", "model"])
def test_latency_leaves_out_the_waits_and_slow_requests_have_their_line(scope):
    run = with_every_25th(Server(scope), (REFILL, 90, "python"), (PREDICT, 10)).play()
    requests = run.requests
    assert (requests.scope, requests.count) == (scope, 240)
    assert (requests.p50_us, requests.p99_us) == pytest.approx((10_000, 100_000), rel=0.02)
    assert run.ranks[0].timers[0].p50_us == requests.p50_us
    (finding,) = run.findings
    assert (finding.id, finding.fix, finding.location) == ("slow_requests", "move_out_of_request", REFILL)
    assert "10 of 240 requests are slow" in run.verdict
    assert run.wall_clock.seconds_in("stall") == 0


def test_a_lock_is_followed_to_the_thread_that_holds_it():
    server = with_every_25th(Server(), (LOCK, 90, "lock"), (PREDICT, 10))
    for number in range(24, 250, 25):
        server.background(150 * number - 10, 100, REFILL)
    (finding,) = server.play().findings
    assert (finding.fix, finding.location) == ("shorten_lock", REFILL)
    assert "for a lock or an event at serve.py:30" in finding.message


def test_a_background_thread_that_makes_the_same_work_longer_is_named():
    server = with_every_25th(Server(), (PREDICT, 100))
    for number in range(24, 250, 25):
        server.background(150 * number, 100, REFILL)
    (finding,) = server.play().findings
    assert (finding.fix, finding.location) == ("move_thread_to_process", REFILL)


@pytest.mark.parametrize(
    ("options", "is_sampled", "cause", "fixes"),
    [
        ({"gc_ms": 90}, True, "gc_pause", ["freeze_gc"]),
        ({"size": 1000}, True, "larger_input", ["bound_inputs"]),
        ({}, True, "same_work", []),
        ({}, False, "unknown", []),
    ],
)
def test_slow_requests_in_the_usual_line_have_only_the_cause_that_was_measured(options, is_sampled, cause, fixes):
    run = with_every_25th(Server(is_sampled=is_sampled), (PREDICT, 100), **options).play()
    assert run.requests.slow.cause == cause
    assert [finding.fix for finding in run.findings if finding.id == "slow_requests"] == fixes


def test_a_change_of_load_is_no_slowdown_and_makes_no_slow_step():
    server = Server()
    for number in range(200):
        server.request(15 * number, 2 + number % 4, (PREDICT, 10))
    for number in range(160):
        server.request(5000 + 40 * (number // 4), 2 + number % 4, (PREDICT, 40))
    for number in range(60):
        server.request(7000 + 500 * number, 2, (PREDICT, 14))
    run = server.play()
    assert (run.findings, run.ranks[0].slow_steps, server.events()) == ([], [], [])
    assert run.requests.slow.cause == "overlap"
    assert run.verdict.startswith("A request takes")
    assert run.wall_clock.seconds_in("training") == pytest.approx(2 + 1.6 + 0.84, rel=0.02)


def test_requests_that_slow_under_the_same_load_are_a_slowdown_with_its_line():
    server = Server()
    for number in range(300):
        server.request(100 * number, 2 + number % 2, (PREDICT, 10), (REFILL, 20 * (number >= 200), "python"))
    finding = next(finding for finding in server.play().findings if finding.id == "slowdown")
    assert finding.location == REFILL
    assert "Requests slowed from 10 ms to 30 ms at about step 200" in finding.message


def test_threads_that_train_have_no_requests():
    server = with_every_25th(Server(), (PREDICT, 10))
    server.journal.write(journal.PHASE_BEGINS, journal.BACKWARD, 0, 2, server.now, 0)
    server.journal.write(journal.PHASE_ENDS, journal.BACKWARD, 0, 2, server.now + 1, 0)
    assert server.play().requests is None


def test_inference_on_one_thread_that_never_waits_has_no_requests():
    server = Server("model")
    for number in range(100):
        server.request(11 * number, 1, (PREDICT, 10))
    run = server.play()
    assert run.requests is None
    assert run.verdict.startswith("A step takes")


@pytest.mark.parametrize(("file", "is_server"), [("socket.py", True), ("multiprocessing/connection.py", False)])
def test_one_thread_serves_requests_if_it_waits_for_clients(file, is_server):
    job = FakeJob()
    for step in range(30):
        job.stack_below = [Location(f"/usr/lib/python3.11/{file}", 10, "recv")]
        job.spend(0.1)
        job.stack_below = []
        job.journal.write(journal.PHASE_BEGINS, journal.FORWARD, step, 1, job.now, 0)
        job.spend(0.02)
        job.step()
    requests = job.end().requests
    assert (requests and requests.p50_us) == (pytest.approx(20_000, rel=0.02) if is_server else None)


def test_steps_on_threads_with_no_other_evidence_give_an_upper_bound():
    run = with_every_25th(Server("step"), (PREDICT, 10)).play()
    assert (run.requests.scope, run.findings) == ("step", [])
    assert run.verdict.startswith("A request takes at most")


def test_a_watcher_that_is_started_again_counts_each_request_once():
    assert with_every_25th(Server(), (PREDICT, 10)).play(restarts_at=150).requests.count == 240


def test_prometheus_has_the_latency_as_a_histogram():
    run = with_every_25th(Server(), (PREDICT, 80)).play()
    record = read_monitor_record("out/monitor/run/rank00000/rank00000.monitor.json")
    status = JobStatus("run", "running", records=[record], requests=run.requests)
    text = generate_latest(registry_of(lambda: status)).decode()
    labels = 'rank="0",run="run",scope="work_item"'
    for bound, count in (("0.005", 0), ("0.025", 230), ("0.1", 240), ("+Inf", 240)):
        assert f'step_profiler_request_latency_seconds_bucket{{le="{bound}",{labels}}} {count}.0' in text
    assert f"step_profiler_request_latency_seconds_sum{{{labels}}} 3.1" in text
