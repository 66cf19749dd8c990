"""What `profiler attach` makes of its samples, which are built here."""

import io
from collections import Counter

import pytest

from profiler.attach.answer import answer_for
from profiler.attach.refusals import Rights, why_refused
from profiler.attach.sampling import SampledProcess
from profiler.attach.terminal import render_attached
from profiler.attach.thread_states import Look, Surroundings, ThreadLook, Ticks, state_of_sleeping_thread
from profiler.common.errors import ProfilerError
from profiler.common.py_spy import PySpyError, RecordedStack, parse_recording
from profiler.common.stacks import Location
from profiler.report.console import new_console

PYTHON = "/env/lib/python3.11"
TORCH = f"{PYTHON}/site-packages/torch"
MAIN = "MainThread"


def line(number, function="<module>"):
    return Location("/job/train.py", number, function)


def library(file, function):
    return Location(file if file.startswith("/") else f"{PYTHON}/{file}", 1, function)


CHILD = [line(90), library("multiprocessing/process.py", "_bootstrap"), library("multiprocessing/process.py", "run")]
THREAD = [library("threading.py", "_bootstrap"), library("threading.py", "run")]
BACKWARD = library(f"{TORCH}/autograd/graph.py", "_engine_run_backward")
QUEUE_OF_PROCESSES = library("multiprocessing/queues.py", "get")
JOIN = library("multiprocessing/process.py", "join")


def process(pid, parent, *times, rank=None, ticks=None):
    """Each of `times` is a thread's name, a stack, a state and its samples of 1,000. A tenth as many looks see it."""
    sampled = SampledProcess(pid, parent, ["python", "train.py", "--token=secret"], is_python=True, seconds=10)
    ids = {name: pid * 100 + index for index, name in enumerate(dict.fromkeys(name for name, *_ in times))}
    recorded = Counter()
    for name, stack, state, samples in times:
        recorded[name, tuple(stack)] += samples
        before, after = (ticks or {}).get(stack[-1], (Ticks(), Ticks()))
        for _ in range(samples // 10):
            sampled.add(Look([ThreadLook(ids[name], name, stack, state, before, after)], rank is not None))
    sampled.recorded = [RecordedStack(ids[name], name, list(stack), count) for (name, stack), count in recorded.items()]
    if rank is not None:
        sampled.rank_variables = {"RANK": str(rank)}
    return sampled


def shares(lines):
    return {entry.location.line: round(entry.share, 2) for entry in lines.lines}


def printed(answer):
    stream = io.StringIO()
    render_attached(answer, new_console(stream))
    return stream.getvalue()


def test_lines_are_split_and_idle_threads_are_left_out():
    job = process(
        2,
        1,
        (MAIN, [line(1)], "python", 500),
        (MAIN, [line(2)], "operators", 300),
        (MAIN, [line(3)], "sleep", 150),
        (MAIN, [line(3)], "other", 50),
        ("heartbeat", [*THREAD, line(9, "beat")], "sleep", 1000),
        ("Pool-1", [*THREAD, library("queue.py", "get")], "queue", 1000),
        # The first line follows the second, and so has the kernel's work before it.
        ticks={line(1): (Ticks(1, 1), Ticks(1, 0)), line(2): (Ticks(2, 1), Ticks(2, 1))},
    )
    answer = answer_for([job])
    split = [(entry.python, entry.operators, entry.waiting, entry.kernel, entry.waits_for) for entry in answer.lines]
    assert split == [(0.5, 0, 0, 0, None), (0, 0.15, 0, 0.15, None), (0, 0, 0.2, 0, "sleep")]
    assert (answer.samples, answer.others, answer.processes[0].role) == (1000, [], "train.py")
    assert "secret" not in printed(answer)


def test_the_time_in_python_comes_from_the_recording_of_the_gil():
    # The looks are wrong about a part of each line, as they are when a thread moves on while it is read.
    times = [(1, "python", 400), (1, "operators", 100), (2, "python", 250), (2, "operators", 250)]
    job = process(2, 1, *((MAIN, [line(number)], state, samples) for number, state, samples in times))
    job.recorded_with_gil = [RecordedStack(200, MAIN, [line(1)], 480), RecordedStack(200, MAIN, [line(2)], 100)]
    split = {entry.location.line: (entry.python, entry.operators) for entry in answer_for([job]).lines}
    assert split == {1: (0.5, 0), 2: (0.1, 0.4)}


def test_a_wait_is_followed_into_the_child_that_works():
    learner = process(2, 1, (MAIN, [line(1), QUEUE_OF_PROCESSES], "queue", 900), (MAIN, [line(2)], "operators", 100))
    tracker = process(3, 2, (MAIN, [library("multiprocessing/resource_tracker.py", "main")], "process", 1000))
    actors = [process(pid, 2, (MAIN, [*CHILD, line(20, "rollout")], "python", 1000)) for pid in (4, 5)]
    answer = answer_for([learner, tracker, *actors])
    holder = answer.lines[0].held_up_by
    assert (holder.name, holder.where) == ("the 2 processes rollout", "train.py:20 in rollout")
    assert [entry.role for entry in answer.processes] == ["train.py", "resource tracker", "rollout", "rollout"]
    assert [group.pids for group in answer.others] == [[4, 5]]


def test_nobody_is_named_where_two_could_hold_it_up():
    waiting = (MAIN, [line(1), library("queue.py", "get")], "queue", 1000)
    first = ("Thread-1 (decode)", [*THREAD, line(10, "decode")], "operators", 1000)
    second = ("Thread-2 (upload)", [*THREAD, line(20, "upload")], "operators", 1000)
    assert answer_for([process(2, 1, waiting, first)]).lines[0].held_up_by.name == "the thread decode"
    assert answer_for([process(2, 1, waiting, first, second)]).lines[0].held_up_by is None


def test_a_pools_parent_and_its_idle_worker_do_not_drown_the_work():
    parent = process(2, 1, (MAIN, [line(1), library("multiprocessing/pool.py", "get")], "process", 1000))
    pool = [*CHILD, library("multiprocessing/pool.py", "worker")]
    idle = process(3, 2, (MAIN, [*pool, QUEUE_OF_PROCESSES], "queue", 1000))
    busy = process(4, 2, (MAIN, [*pool, line(20, "trial")], "python", 1000))
    answer = answer_for([parent, idle, busy])
    assert (shares(answer), answer.others) == ({20: 1}, [])
    assert [entry.role for entry in answer.processes] == ["train.py", "pool worker", "trial"]


def test_a_servers_lines_are_those_of_its_requests():
    times = [(MAIN, [line(1), library("selectors.py", "select")], "socket", 1000)]
    for name in ("Worker-0", "Worker-1"):
        times += [
            (name, [*THREAD, library("queue.py", "get")], "queue", 980),
            (name, [*THREAD, line(5, "predict")], "operators", 20),
        ]
    answer = answer_for([process(2, 1, *times)])
    assert (answer.name, shares(answer)) == ("the threads Worker", {5: 1})


def test_a_job_that_stands_still_shows_where_each_process_stands():
    parent = process(2, 1, (MAIN, [line(1), JOIN], "process", 1000))
    child = process(3, 2, (MAIN, [*CHILD, line(20, "work")], "lock", 1000))
    answer = answer_for([parent, child])
    assert (shares(answer), list(map(shares, answer.others))) == ({1: 1}, [{20: 1}])


def test_a_stack_that_has_lost_its_callers_gets_them_back():
    whole = [line(1), line(3, "score"), line(3, "<genexpr>")]
    answer = answer_for([process(2, 1, (MAIN, whole, "python", 900), (MAIN, whole[-1:], "python", 100))])
    assert [(entry.where, entry.share) for entry in answer.lines] == [("train.py:3 in score", 1)]


def ranks(*extra_times):
    """Each rank computes for half of the time, and spends the other half as its entry says."""
    launcher = process(2, 1, (MAIN, [library(f"{TORCH}/distributed/run.py", "main")], "sleep", 1000))
    members = [
        process(10 + rank, 2, (MAIN, [line(1)], "operators", 500), (MAIN, *extra, 500), rank=rank)
        for rank, extra in enumerate(extra_times)
    ]
    return answer_for([launcher, *members])


WAITS = ([line(2), BACKWARD], "peers")
AUGMENTS = ([line(3), line(30, "augment")], "python")
SPINS = ([line(4)], "operators")


def test_the_rank_that_the_others_wait_for():
    answer = ranks(WAITS, WAITS, AUGMENTS, WAITS)
    assert (answer.name, answer.differing_rank.where) == ("rank 2", "train.py:30 in augment")
    [others] = answer.others
    [wait] = [entry for entry in others.lines if entry.waits_for]
    assert (others.name, wait.held_up_by.name, wait.held_up_by.location.line) == ("ranks 0-1,3", "rank 2", 30)
    assert "Rank 2 differs" in printed(answer) and "holds the job back" in printed(answer)
    assert answer.processes[0].role == "launcher"


def test_a_rank_differs_without_blame_where_no_wait_is_seen():
    answer = ranks(SPINS, AUGMENTS, SPINS)
    assert (answer.differing_rank.rank, answer.differing_rank.others_wait) == (1, None)


def test_ranks_that_do_the_same_do_not_differ():
    answer = ranks(WAITS, WAITS)
    assert (answer.differing_rank, answer.name, answer.samples) == (None, "ranks 0-1", 2000)


@pytest.mark.parametrize(
    ("stack", "wait", "surroundings", "expected"),
    [
        ([line(1), BACKWARD], None, Surroundings(False, False, True), "peers"),
        ([line(1), BACKWARD], None, Surroundings(False, True, True), "operators"),
        ([line(1)], "lock", Surroundings(True, False, False), "thread"),
        ([line(1)], "lock", Surroundings(False, False, False), "lock"),
        ([line(1)], "sleep", Surroundings(True, True, True), "sleep"),
    ],
)
def test_what_a_sleeping_thread_waits_for(stack, wait, surroundings, expected):
    assert state_of_sleeping_thread(stack, wait, surroundings) == expected


def test_recordings_are_read_whatever_their_names_hold():
    text = "thread (0x7F): a b;<module> (/my (old) a;b/a.py:3);A.run (<frozen runpy>) 7\nthread (5) 9\n"
    text += "thread (6);f (/a.py:1) 2\n"
    stack = [Location("/my (old) a;b/a.py", 3, "<module>"), Location("<frozen runpy>", 0, "run")]
    assert parse_recording(text) == [(127, "a b", stack, 7), (6, None, [Location("/a.py", 1, "f")], 2)]


@pytest.mark.parametrize(
    ("rights", "cause", "remedy"),
    [
        (Rights(None, False, 1, False), "ptrace_scope is 1", "sudo"),
        (Rights(None, False, 1, True), "ptrace_scope is 1", "--cap-add SYS_PTRACE"),
        (Rights(None, True, 3, False), "even to root", "profiler run"),
        (Rights("ada", False, 0, False), "the user ada", "sudo"),
        (Rights(None, False, 0, True), "container lacks", "--cap-add SYS_PTRACE"),
        (Rights(None, True, 0, True), "sandbox", "from outside"),
    ],
)
def test_a_refusal_has_its_cause_and_its_remedy(rights, cause, remedy):
    assert cause in why_refused(7, rights) and remedy in why_refused(7, rights)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"error": PySpyError("version", "Unsupported version of Python: 3.99")}, r"3\.99.*--upgrade py-spy"),
        ({"error": PySpyError("missing", "")}, "pip install py-spy"),
        ({"error": PySpyError("other", "No such file"), "has_ended": True}, "ended before"),
    ],
)
def test_why_there_are_no_samples(facts, expected):
    with pytest.raises(ProfilerError, match=expected):
        answer_for([SampledProcess(7, 1, ["python"], is_python=True, **facts)])
