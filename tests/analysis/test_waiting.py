"""Waiting is not Python. The traces, their samples and the monitor's records are built, so the answers are known."""

import msgspec
import pytest
from built_traces import event, launch, step, write

from profiler import analyse
from profiler.analysis.monitored_run import judge_run
from profiler.common.stacks import Location
from profiler.records.attempt import Launch, TimeSpent
from profiler.records.capture_notes import BusyThread, Samples, ThreadSample, WaitedFor
from profiler.records.monitor_record import Hang, Histogram, MonitorRecord, Stall, Stretch
from profiler.records.stack_times import StackTally, StackTree

STEP_US = 100_000
STEPS = 4
FIRST_US = 1000
LIBRARY = "/usr/lib/python3.11/"
LOOP = Location("/job/train.py", 20, "main")
WAIT = Location("/job/train.py", 7, "next_batch")
IN_QUEUE = [LOOP, WAIT, Location(f"{LIBRARY}queue.py", 171, "get"), Location(f"{LIBRARY}threading.py", 327, "wait")]
IN_PYTHON = [LOOP, Location("/job/train.py", 12, "encode")]
IN_MODEL = [Location("/job/train.py", 22, "main")]
ROLLOUT = ("the process rollout", [Location("/job/env.py", 30, "rollout"), Location("/job/env.py", 5, "env_step")])


def backward(at, duration):
    return [event("autograd::engine::evaluate_function: MmBackward0", at, duration), event("aten::mm", at, duration)]


def training(at):
    """A gap of 80 ms, and then 20 ms of work."""
    return [event("aten::linear", at + 80_000, 10_000), *backward(at + 90_000, 10_000)]


def serving(at):
    return [event("aten::linear", at + 80_000, 20_000)]


def waiting(stack, state, holder=None, until_us=80_000, after=IN_MODEL):
    """Return what gives the stack, the state and the holder at each time in a step."""
    return lambda in_step_us: (stack, state, holder) if in_step_us < until_us else (after, "python", None)


def trace_of(one_step, sample_at, path="t.json", change=None, interval_us=5000, **metadata):
    starts = [FIRST_US + number * STEP_US for number in range(STEPS)]
    events = [item for number, at in enumerate(starts) for item in (step(number, at, STEP_US), *one_step(at))]
    tree = StackTree()
    samples = Samples(began_ns=FIRST_US * 1000, loop_stack=tree.add([LOOP]))
    for index, after_us in enumerate(range(2500, STEPS * STEP_US, interval_us)):
        stack, state, holder = sample_at(after_us % STEP_US)
        samples.after_ns.append(after_us * 1000)
        samples.weight_ns.append(interval_us * 1000)
        samples.stack.append(tree.add(stack))
        samples.state.append(state)
        samples.kernel_share.append(0.0)
        samples.thread.append(1)
        if holder:
            samples.waited_for.append(WaitedFor(index, holder[0], tree.add(holder[1])))
    if change:
        change(samples, tree)
    samples.stacks = tree.stored([])
    notes = {"run": "run", "samples": msgspec.to_builtins(samples)}
    return write(path, events, stepProfiler=notes, baseTimeNanoseconds=0, **metadata)


def capture_of(*arguments, **options):
    return analyse(trace_of(*arguments, **options)).captures[0]


def shares(capture):
    return {cause: round(share, 2) for cause, share in capture.shares_by_cause}


def helper_thread(state_while_waited_for, state_otherwise):
    def change(samples, tree):
        for index, state in enumerate(samples.state):
            helper_state = state_otherwise if state == "python" else state_while_waited_for
            samples.other_threads.append(ThreadSample(index, 2, "loader", tree.add(ROLLOUT[1]), helper_state, 0.0))

    return change


def test_a_wait_has_its_line_and_the_line_of_whoever_holds_it_up():
    capture = capture_of(training, waiting(IN_QUEUE, "queue", ROLLOUT))
    (finding,) = capture.findings
    assert (finding.id, finding.fix, finding.location) == ("waiting", "speed_up_helper", WAIT)
    assert "waits for a queue" in finding.message
    assert "the process rollout, at env.py:5 in env_step" in finding.message
    assert finding.gain_low_us < finding.gain_us <= 80_000
    assert shares(capture) == {"waiting": 0.8, "compute": 0.2}
    assert capture.critical_path[0].location == WAIT


@pytest.mark.parametrize(
    ("state", "holder", "fix"),
    [
        ("sleep", None, "shorten_sleep"),
        ("socket", None, "overlap_io"),
        ("file", None, "overlap_io"),
        ("lock", ROLLOUT, "hold_lock_briefly"),
        ("lock", None, "find_what_is_awaited"),
        ("process", ("the process ffmpeg", []), "speed_up_helper"),
    ],
)
def test_the_advice_fits_the_kind_of_wait(state, holder, fix):
    (finding,) = capture_of(training, waiting([LOOP, WAIT], state, holder)).findings
    assert (finding.id, finding.fix) == ("waiting", fix)


def test_python_and_a_wait_in_one_gap_are_told_apart():
    capture = capture_of(training, waiting([LOOP, WAIT], "sleep", until_us=50_000, after=IN_PYTHON))
    assert shares(capture) == {"waiting": 0.5, "python": 0.3, "compute": 0.2}
    assert [(finding.id, finding.location) for finding in capture.findings] == [
        ("waiting", WAIT),
        ("python", IN_PYTHON[-1]),
    ]


@pytest.mark.parametrize("period_us", [625, 2500])
def test_waits_that_are_shorter_than_the_time_between_samples_all_count(period_us):
    def one_step(at):
        starts = range(at, at + STEP_US, period_us)
        return [event("aten::mm", start + period_us * 0.8, period_us * 0.2) for start in starts]

    def sample_at(in_step_us):
        is_waiting = in_step_us % period_us < period_us * 0.8
        return ([LOOP, WAIT], "sleep", None) if is_waiting else (IN_MODEL, "operators", None)

    assert shares(capture_of(one_step, sample_at, interval_us=5003))["waiting"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("stack", "cause"), [(IN_QUEUE, "waiting"), ([LOOP, WAIT], "python")])
def test_without_states_the_frames_tell_where_they_can(stack, cause):
    capture = capture_of(training, waiting(stack, "queue"), change=lambda samples, _: samples.state.clear())
    assert [finding.id for finding in capture.findings] == [cause]


def test_a_wait_for_the_gil_stays_contention():
    def change(samples, tree):
        for index in range(len(samples.stack)):
            samples.busy_threads.append(BusyThread(index, "metrics", tree.add(IN_PYTHON), 1000, 4_900_000))

    assert [finding.id for finding in capture_of(training, waiting([LOOP], "lock"), change=change).findings] == [
        "contention"
    ]


@pytest.mark.parametrize("holder", [None, ("the thread client", ROLLOUT[1])])
def test_a_servers_wait_for_requests_is_no_finding(holder):
    capture = capture_of(serving, waiting(IN_QUEUE, "queue", holder), change=helper_thread("sleep", "sleep"))
    assert (capture.findings, shares(capture)["waiting"]) == ([], 0.8)
    assert "waiting for a request" in capture.verdict


@pytest.mark.parametrize(("function", "findings"), [("_bootstrap", []), ("join", ["waiting"])])
def test_a_server_in_a_process_of_multiprocessing_is_not_taken_for_its_client(function, findings):
    process = Location(f"{LIBRARY}multiprocessing/process.py", 1, function)
    receive = Location(f"{LIBRARY}multiprocessing/connection.py", 1, "_recv")
    capture = capture_of(serving, waiting([process, WAIT, receive], "process"))
    assert [finding.id for finding in capture.findings] == findings


def test_a_server_that_is_mostly_idle_is_told_of_its_python():
    capture = capture_of(serving, waiting(IN_QUEUE, "queue", until_us=65_000, after=IN_PYTHON))
    assert [(finding.id, finding.fix) for finding in capture.findings] == [("python", "speed_up_python")]


def test_inference_that_waits_for_its_own_work_has_a_finding():
    call = [LOOP, WAIT, Location(f"{LIBRARY}http/client.py", 1, "getresponse")]
    for sample_at in (waiting(IN_QUEUE, "queue", ROLLOUT), waiting(call, "socket")):
        assert [finding.id for finding in capture_of(serving, sample_at).findings] == ["waiting"]


@pytest.mark.parametrize(("state_otherwise", "python_gain_us"), [("operators", 0), ("queue", 28_500)])
def test_no_other_fix_helps_while_a_thread_that_never_rests_sets_the_pace(state_otherwise, python_gain_us):
    sample_at = waiting(IN_QUEUE, "queue", ("the thread loader", ROLLOUT[1]), until_us=50_000, after=IN_PYTHON)
    capture = capture_of(training, sample_at, change=helper_thread("operators", state_otherwise))
    gains = {finding.id: finding.gain_us for finding in capture.findings}
    assert gains == pytest.approx({"waiting": 47_500, "python": python_gain_us}, abs=100)


@pytest.mark.parametrize(("kernel_us", "found"), [(99_900, []), (19_000, ["waiting"])])
def test_a_wait_only_counts_while_the_gpu_has_no_work(kernel_us, found):
    def one_step(at):
        return launch("aten::mm", at, "gemm", at + 20, kernel_us) + launch(
            "aten::mm", at + 80_000, "gemm", at + 99_950, 40
        )

    capture = capture_of(one_step, waiting([LOOP, WAIT], "sleep"))
    assert [finding.id for finding in capture.findings if finding.id in ("waiting", "python")] == found


def test_a_rank_that_waits_is_a_straggler_with_that_cause():
    for rank, wait_us in enumerate((0, 79_000)):

        def one_step(at, wait_us=wait_us):
            reduce = event("gloo:all_reduce", at + wait_us + 20_000, 80_000 - wait_us, "user_annotation", tid=2)
            return [*backward(at + wait_us, 20_000), reduce]

        sample_at = waiting(IN_QUEUE, "queue", ROLLOUT, until_us=wait_us)
        trace_of(one_step, sample_at, f"job/rank{rank}.pt.trace.json", rank=rank)
    late, wait = analyse("job").captures[0].findings
    assert (late.id, late.ranks, late.cause, late.fix) == ("straggler", [1], "waiting", "speed_up_helper")
    assert (wait.id, wait.explains, wait.gain_us) == ("waiting", "straggler", pytest.approx(75_000, rel=0.02))


@pytest.mark.parametrize(
    ("function", "trains", "fix"),
    [("encode", True, "prepare_once"), ("env_step", True, "speed_up_python"), ("encode", False, "speed_up_python")],
)
def test_what_differs_in_each_step_is_not_to_be_prepared_once(function, trains, fix):
    def one_step(at):
        return [event("aten::lift_fresh", at + 79_990, 5), *(training if trains else serving)(at)]

    (finding,) = capture_of(one_step, waiting([LOOP, Location("/job/train.py", 3, function)], "python")).findings
    assert (finding.id, finding.fix) == ("python", fix)


# Monitored runs


def record_of(stack, state, holder=(None, None), has_trained=True, **fields):
    tally = StackTally()
    tally.add(stack, state, 8 * 10**9, 0, 400, *holder)
    tally.add(IN_MODEL, "operators", 2 * 10**9, 0, 100)
    return MonitorRecord(
        run="run",
        rank=0,
        host="host",
        timers={"step": Histogram(100, 10e6, 1e5), **fields.pop("timers", {})},
        stretches=[Stretch(0, 100, 10e6, 1e5, 0, None)],
        stack_times=tally.stored([]),
        spent=TimeSpent(began_at=0, launch=Launch(), first_step=0, has_trained=has_trained),
        **fields,
    )


def run_findings(record, captures=()):
    return judge_run("run", [record], {}, captures=captures).findings


def test_a_run_without_a_capture_has_its_wait():
    (finding,) = run_findings(record_of(IN_QUEUE, "queue", ROLLOUT))
    assert (finding.id, finding.fix, finding.location, finding.share) == ("waiting", "speed_up_helper", WAIT, 0.8)
    assert "the process rollout, at env.py:5 in env_step" in finding.message
    assert finding.gain_low_us < finding.gain_us < 80_000 < finding.gain_high_us <= STEP_US


def test_a_capture_and_its_run_give_one_finding():
    capture = capture_of(training, waiting(IN_QUEUE, "queue", ROLLOUT))
    assert run_findings(record_of(IN_QUEUE, "queue", ROLLOUT), [capture]) == capture.findings


def test_the_wait_of_a_hang_is_no_wait_in_every_step():
    hang = Hang(30, "train.py:7 in next_batch", "", began_at=1, noticed_at=2, ended_at=9, location=WAIT)
    assert "waiting" not in [finding.id for finding in run_findings(record_of([LOOP, WAIT], "sleep", hangs=[hang]))]


def test_a_monitored_server_that_waits_for_requests_has_no_finding():
    assert run_findings(record_of(IN_QUEUE, "queue", has_trained=False)) == []


@pytest.mark.parametrize("has_data_loader", [True, False])
def test_a_runs_wait_for_data_is_told_once(has_data_loader):
    loader = [Location("/env/site-packages/torch/utils/data/dataloader.py", 1, "__next__")] * has_data_loader
    timers = {"data": Histogram(100, 8e6, 8e4)}
    record = record_of([LOOP, *loader, WAIT], "sleep", timers=timers, has_data_loader=has_data_loader)
    assert [finding.id for finding in run_findings(record)] == ["data_loading"]


@pytest.mark.parametrize("has_trained", [True, False])
def test_a_rare_wait_is_a_stall_whose_advice_does_not_speak_of_training(has_trained):
    stalls = {"next_batch": Stall("train.py:7 in next_batch", [], 2, 8e6, [30, 60], WAIT)}
    (finding,) = run_findings(record_of([LOOP, WAIT], "file", has_trained=has_trained, stalls=stalls))
    assert (finding.id, "training" in finding.advice) == ("stall", False)


@pytest.mark.parametrize(("interval_us", "is_uncertain"), [(5000, False), (201_000, True)])
def test_a_line_of_python_that_rests_on_one_or_two_samples_is_called_uncertain(interval_us, is_uncertain):
    def short_gap(at):
        return [event("aten::linear", at + 20_000, 70_000), *backward(at + 90_000, 10_000)]

    capture = capture_of(short_gap, waiting(IN_PYTHON, "python", until_us=20_000), interval_us=interval_us)
    (finding,) = [finding for finding in capture.findings if finding.id == "python"]
    assert finding.where == "train.py:12 in encode"
    assert ("The line is uncertain, since it rests on 2 samples." in finding.message) == is_uncertain
