"""Each mishap in a real process: its exit status, its message and its files."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import (
    cli,
    job,
    load,
    manifests,
    names,
    python,
    script,
    serving,
    shown,
    states,
    steps_in,
    torchrun,
    traces,
    wait_for,
)

ENDINGS = {
    "stop": ("prof.stop()", 0, ""),
    "exit": ("sys.exit(7)", 7, ""),
    "exception": ("raise KeyError('mine')", 1, "KeyError: 'mine'"),
    "ctrl-c": (
        "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)",
        -signal.SIGINT,
        "KeyboardInterrupt",
    ),
    "sigterm": ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM, ""),
}


@pytest.mark.parametrize(("ending", "status", "message"), ENDINGS.values(), ids=ENDINGS)
def test_a_job_that_ends_inside_a_window_keeps_it(ending, status, message):
    result = job(f"prof = make(2, 9).start()\nloop(prof, 4)\nwork()\n{ending}", status=status)
    assert message in result.stderr
    assert "is partial" in result.stderr
    assert "profiler/capture" not in result.stderr
    (trace,), (manifest,) = traces(), manifests()
    assert names(trace).count("aten::linear") == 3
    assert manifest["partial"]
    assert (manifest["steps"], manifest["unfinished_step"]) == ([2, 3], 4)


def test_the_users_sigterm_handler_still_decides():
    result = job(
        """
        def mine(*_):
            print("mine ran", flush=True)
        signal.signal(signal.SIGTERM, mine)
        with make(2, 5, every=5) as prof:
            loop(prof, 3)
            signal.raise_signal(signal.SIGTERM)
            loop(prof, 8)
            assert signal.getsignal(signal.SIGTERM) is mine
        show(prof)

        # One that is installed inside a window finds what it would have found.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with make(0, 5) as prof:
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)) is signal.SIG_DFL
            work()
            signal.raise_signal(signal.SIGTERM)
        """,
        status=42,
    )
    assert result.stdout.count("mine ran") == 1
    assert states(result) == ["partial", "published"]
    assert len(traces()) == 3


def test_sigterm_still_ends_a_job_that_is_stuck_in_native_code():
    result = job(
        """
        import ctypes, profiler.capture.signals
        profiler.capture.signals.STUCK_SECONDS = 0.2
        prof = make(0, 5).start()
        mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        libc.pthread_mutex_lock(mutex)
        def terminate_once_stuck():
            while mutex.raw[0] != 2:  # Locked, with a waiter.
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
        threading.Thread(target=terminate_once_stuck).start()
        libc.pthread_mutex_lock(mutex)
        """,
        status=-signal.SIGTERM,
    )
    assert "stuck in native code" in result.stderr


def test_signals_during_the_export_lose_nothing():
    job(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        disable = torch.autograd.profiler._disable_profiler
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        for number in (signal.SIGINT, signal.SIGALRM, signal.SIGTERM):
            torch.autograd.profiler._disable_profiler = lambda: (disable(), signal.raise_signal(number))[0]
            try:
                with make() as prof:
                    loop(prof, 9)
                sys.exit("the signal was swallowed")
            except (KeyboardInterrupt, ZeroDivisionError):
                pass
        """,
        status=-signal.SIGTERM,
    )
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]] * 3


def test_a_job_that_never_reaches_its_window_says_so():
    result = job("""
        for steps in (3, 9, 10):
            with make(10, 12) as prof:
                loop(prof, steps)
            assert [capture.state for capture in prof.captures] == ["missed"]
        make(10, 12).start(step=50)
    """)
    for words in (
        "stopped at step 3, before its window at step 10",
        "stopped at step 9",
        "before any work of step 10",
        "started at step 50",
    ):
        assert words in result.stderr
    assert os.listdir("out") == []


def test_results_are_bit_for_bit_the_same():
    job("""
        import random
        def train(prof):
            torch.manual_seed(0), random.seed(0)
            net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
            optimizer, losses = torch.optim.AdamW(net.parameters()), []
            with prof:
                prof.attach(net, optimizer)
                for batch in prof.timed(torch.utils.data.DataLoader(torch.randn(40, 8), 4, shuffle=True)):
                    with prof.span("forward"):
                        loss = net(batch).square().mean() * random.random()
                    optimizer.zero_grad(), loss.backward(), optimizer.step(), prof.step()
                    losses.append(loss.item())
            return losses, [weight.tolist() for weight in net.parameters()]
        profiled = train(make(every=4, repeat=2, level="level2", top={"monitor": {"enable": True}}))
        assert profiled == train(make(top={"enable": False}))
    """)
    assert len(traces()) == 2


def test_a_fault_is_logged_once_and_later_captures_work_or_strict_raises():
    result = job(
        """
        export = torch.profiler.profile.export_chrome_trace
        def failing(profile, *arguments, **options):
            if profile.step_num != 5:
                raise RuntimeError("kineto broke")
            export(profile, *arguments, **options)
        torch.profiler.profile.export_chrome_trace = failing
        with make(1, 2, every=2, repeat=3) as prof:
            loop(prof, 8)
        show(prof)
        print("strict", file=sys.stderr)
        with make(top={"strict": True}) as prof:
            loop(prof, 8)
    """,
        status=1,
    )
    relaxed, strict = result.stderr.split("strict\n", 1)
    assert relaxed.count("kineto broke") == 1
    assert states(result) == ["failed", "failed", "published"]
    assert "kineto broke" in shown(result)[0]["error"]
    assert "ProfilerError: The capture at step 2 failed" in strict
    assert [manifest["steps"] for manifest in manifests()] == [[5]]


def test_another_profiler_keeps_its_results_and_we_keep_ours():
    result = job("""
        def theirs():
            with torch.profiler.profile() as other:
                work()
            other.export_chrome_trace("theirs.json")
            assert "aten::linear" in open("theirs.json").read()
        def on_thread():
            thread = threading.Thread(target=theirs)
            thread.start()
            while not prof._session._recorder._recording.made_way:
                time.sleep(0.01)
            loop(prof, 1), thread.join()

        with make(2, 5, every=10, repeat=6) as prof:
            loop(prof, 3), theirs(), loop(prof, 7)      # inside our window
            loop(prof, 1), theirs(), loop(prof, 9)      # inside our warm-up
            with torch.profiler.profile() as other:     # around our window
                loop(prof, 10)
            other.export_chrome_trace("around.json")
            with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)) as other:
                loop(prof, 10), other.step(), work()    # warming up around our window
            other.export_chrome_trace("warming.json")
            loop(prof, 3), on_thread(), loop(prof, 6)   # on another thread, inside our window
            loop(prof, 10)
        show(prof)
    """)
    assert states(result) == ["partial", "published", "skipped", "skipped", "partial", "published"]
    assert "another profiler" in result.stderr
    assert "aten::linear" in Path("warming.json").read_text()
    assert steps_in(traces()[-1]) == [52, 53, 54]


def test_a_profiler_on_another_thread_that_we_cannot_make_way_for():
    result = job("""
        import profiler.capture.session
        profiler.capture.session.MAKE_WAY_SECONDS = 0
        def theirs():
            with torch.profiler.profile():
                work()
            print("theirs ran")
        with make(2, 5, every=10) as prof:
            thread = threading.Thread(target=theirs)
            loop(prof, 3), thread.start(), thread.join(), loop(prof, 14)
        show(prof)
    """)
    # Older releases refuse the second profiler, and leave the first alone.
    assert states(result) == ["failed" if "theirs ran" in result.stdout else "partial", "published"]
    assert names(traces()[-1]).count("aten::linear") == 3


def test_a_range_may_span_captures():
    result = job(
        """
        with make(0, 1, every=1, repeat=20) as prof:
            for _ in range(10):
                with torch.profiler.record_function("long"), prof.span("ours"):
                    for _ in range(200):
                        work()
                    prof.step()
                work(), prof.step()
        assert "record" not in vars(torch.profiler.record_function)
        show(prof)
        """,
        env={"MALLOC_MMAP_THRESHOLD_": "4096"},  # Freed memory is unmapped, so a late write would crash.
    )
    assert states(result) == ["published"] * 20
    assert {"long", "ours"} <= set(names(traces()[0]))


def test_a_collective_may_be_in_flight_when_a_window_ends():
    script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        side, is_first = dist.new_group(), dist.get_rank() == 0
        with make(0, 1, every=3, repeat=5) as prof:
            for step in range(15):
                work()
                if is_first:
                    pending = dist.all_reduce(torch.ones(9), async_op=True)
                prof.step()
                # Torch would write the collective's end into freed memory, had its profiler stopped by now.
                assert not is_first or step % 3 or torch.autograd._profiler_enabled()
                dist.barrier(group=side)
                pending.wait() if is_first else dist.all_reduce(torch.ones(9))
        dist.barrier()
        dist.destroy_process_group()
    """)
    python(*torchrun(2), "job.py", env={"MALLOC_MMAP_THRESHOLD_": "4096"})
    assert [steps_in(trace) for trace in traces()] == [[step] for step in range(0, 15, 3) for _ in range(2)]
    assert [names(trace).count("aten::linear") for trace in traces()] == [1] * 10


def test_other_threads():
    result = job(
        """
        from concurrent.futures import ThreadPoolExecutor
        def on_thread(action):
            thread = threading.Thread(target=action)
            thread.start(), thread.join()

        prof = make().start()                       # steps on a thread of their own
        on_thread(lambda: loop(prof, 8)), prof.stop()
        prof.start()                                # the recording thread ends inside the window
        on_thread(lambda: loop(prof, 3)), prof.stop()
        prof.start()                                # another thread steps past the end
        loop(prof, 3), on_thread(lambda: loop(prof, 5)), loop(prof, 1), prof.stop()
        prof.start()                                # another thread stops
        loop(prof, 3), on_thread(prof.stop), loop(prof, 1)
        with ThreadPoolExecutor(1) as pool:         # the recording thread is idle at stop()
            prof.start(), pool.submit(loop, prof, 3).result(), prof.stop()
        show(prof)

        prof.start()                                # the recording thread never comes back
        inside = threading.Event()
        threading.Thread(target=lambda: (loop(prof, 3), inside.set(), time.sleep(999)), daemon=True).start()
        inside.wait()
        sys.exit(3)
    """,
        status=3,
    )
    assert states(result) == ["published", "partial", "published", "partial", "partial"]
    assert all("aten::linear" in names(trace) for trace in traces())
    assert "only the work of the thread that began it" in result.stderr
    assert "could not stop the recording from this thread" in result.stderr


def test_a_restart_from_another_thread_does_not_orphan_the_open_capture():
    result = job("""
        def restart():
            thread = threading.Thread(target=lambda: (prof.stop(), prof.start()))
            thread.start(), thread.join()

        prof = make().start()
        loop(prof, 3), restart(), loop(prof, 1)     # the next step ends it, and the new window works
        assert not torch.autograd._profiler_enabled()
        loop(prof, 5), prof.stop(), prof.start()
        loop(prof, 3), restart(), restart(), prof.stop()    # so does stop(), however many restarts later
        assert not torch.autograd._profiler_enabled()
        show(prof)
    """)
    assert [state for state in states(result) if state != "missed"] == ["partial", "published", "partial"]
    assert len(traces()) == 3


def test_forks_and_loader_workers_born_inside_a_window():
    result = job("""
        import psutil
        class Busy(torch.utils.data.Dataset):
            def __len__(self):
                return 1
            def __getitem__(self, index):
                before = psutil.Process().memory_info().rss
                for _ in range(200_000):
                    torch.ones(3)
                return psutil.Process().memory_info().rss - before
        def fork_and_exit():
            if (child := os.fork()) == 0:
                loop(prof, 9), prof.stop()
                sys.exit(5)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5

        with make(level="level2") as prof:
            loop(prof, 3), fork_and_exit()
            (growth,) = torch.utils.data.DataLoader(Busy(), num_workers=1, multiprocessing_context="fork")
            loop(prof, 3)
        fork_and_exit()
        assert growth < 12e6, growth
        show(prof)
    """)
    assert states(result) == ["published"]
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]]


def test_whatever_torch_writes_is_published_as_json():
    Path('we"ird.py').write_text("import torch\ndef call():\n    torch.ones(2).clamp(min=float('-inf'))\n")
    job(r"""
        import importlib
        weird = importlib.import_module('we"ird')
        with make(0, 1, level="level2", save_path='out/a "b" \\ 轨迹') as prof:
            for name in ('Za"b', 'f({"a": "b", "c": "d"})', 'ends"', "训练\\"):
                with torch.profiler.record_function(name) as opened:
                    assert opened.name == name
                    weird.call()
            with torch._C._profiler._RecordFunctionFast("keywords", [], {"k": float("inf")}):
                torch.autograd._add_metadata_json("note", '"un"balanced"')
            prof.step()
    """)
    (trace,) = traces()
    assert {'Za"b', 'f({"a": "b", "c": "d"})', 'ends"', "训练\\", "keywords"} <= set(names(trace))
    # Newer releases write an apostrophe for a quote in a source path.
    assert any('we"ird.py' in name or "we'ird.py" in name for name in names(trace))
    assert load(trace)["note"] == 'un"balanced'
    repairs = manifests()[0]["repairs"]
    assert repairs["names"] == 4
    assert repairs["quotes"] >= 1
    assert "dropped_events" not in repairs


def test_a_range_can_be_scripted_and_compiled_inside_a_window():
    job("""
        def ranged(x):
            with torch.autograd.profiler.record_function("训练"):
                return x.sin()
        compiled = torch.compile(ranged, backend="eager", fullgraph=True)
        scripted = getattr(torch.jit, "script", lambda function: function)  # Torch 2.16 has no TorchScript.
        with make(0, 1) as prof, torch._dynamo.config.patch(error_on_recompile=True):
            ranged(torch.ones(2)), scripted(ranged)(torch.ones(2)), compiled(torch.ones(2))
            prof.step()
            compiled(torch.ones(2))
    """)
    assert "训练" in names(traces()[0])


def test_a_vanished_folder_loses_nothing():
    result = job("""
        import shutil
        from profiler.capture import publisher
        spawn, vanish = publisher.WorkerProcess, []
        def spawn_late(*arguments):
            if vanish and vanish.pop():
                shutil.rmtree("out")
            return spawn(*arguments)
        publisher.WorkerProcess = spawn_late

        with make() as prof:                        # before the export
            loop(prof, 3), shutil.rmtree("out"), loop(prof, 3)
        assert os.path.exists(prof.captures[0].paths[0])
        vanish.append(1)
        with prof:                                  # between the export and the worker
            os.chdir(os.getcwd()), loop(prof, 6)
        show(prof)
    """)
    assert states(result) == ["published"] * 2
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]]


def test_when_save_path_takes_nothing_the_export_waits_in_staging():
    result = job("""
        with make() as prof:
            os.rmdir("out"), open("out", "w").close()
            loop(prof, 6)
        show(prof)
    """)
    assert states(result) == ["failed"]
    assert "profiler recover" in result.stderr
    assert Path(shown(result)[0]["paths"][0]).exists()
    os.unlink("out")
    cli("recover", "out")
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]]


def test_an_export_cut_by_a_full_disk_keeps_what_was_written():
    result = job("""
        import resource
        with make(0, 300, every=400) as prof:
            resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
            loop(prof, 300)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            loop(prof, 400)
        show(prof)
    """)
    assert states(result) == ["partial", "published"]
    assert "cut short" in result.stderr
    assert 0 < names(traces()[0]).count("aten::linear") < 300


WORKER_FAULT = """
from profiler.capture import publisher
spawn, faults = publisher.WorkerProcess, {faults}
def spawn_and_signal(*arguments):
    worker = spawn(*arguments)
    if faults:
        os.kill(worker._pid, faults.pop())
    return worker
publisher.WorkerProcess = spawn_and_signal
with make(top={top}) as prof:
    loop(prof, 6)
show(prof)
import psutil
assert not psutil.Process().children()
"""


def test_a_killed_worker_is_replaced():
    assert states(job(WORKER_FAULT.format(faults="[signal.SIGKILL]", top={}))) == ["published"]


@pytest.mark.parametrize(
    ("faults", "top", "message"),
    [("[signal.SIGKILL] * 9", {}, "killed by signal 9"), ("[signal.SIGSTOP]", {"stop_timeout": 0.5}, "stop_timeout")],
)
def test_recover_finishes_what_the_worker_could_not(faults, top, message):
    result = job(WORKER_FAULT.format(faults=faults, top=top))
    assert states(result) == ["failed"]
    assert message in result.stderr
    assert "profiler recover" in cli("analyse", "out", status=2).stderr
    assert cli("recover", "out").stdout.strip() == str(traces()[0].absolute())
    assert steps_in(traces()[0]) == [2, 3, 4]
    assert "Nothing is left" in cli("recover", "out").stderr


def test_the_worker_of_a_killed_job_finishes_and_ends():
    script("""
        from profiler.capture import publisher
        spawn, spawned = publisher.WorkerProcess, threading.Event()
        def spawn_paused(*arguments):
            worker = spawn(*arguments)
            os.kill(worker._pid, signal.SIGSTOP), spawned.set()
            return worker
        publisher.WorkerProcess = spawn_paused
        prof = make(1, 2, every=3).start()
        loop(prof, 3), spawned.wait(), loop(prof, 3)
        print("ready", flush=True), time.sleep(999)
    """)
    with serving() as start:
        process = start(["job.py"], stdout=subprocess.PIPE)
        process.stdout.readline()
        (worker,) = psutil.Process(process.pid).children()
        worker.resume(), process.kill()
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert [steps_in(trace) for trace in traces()] == [[1], [4]]


def test_memory_and_disk_are_flat_over_200_captures():
    Path("out/earlier_step00000001").mkdir(parents=True)
    Path("out/earlier_step00000001/rank00000.pt.trace.json.gz").write_text("not ours")
    result = job("""
        import glob, psutil
        sizes = []
        with make(0, 1, every=2, repeat=200, top={"keep_last": 3}) as prof:
            for capture in range(200):
                for _ in range(30):
                    work()
                loop(prof, 2)
                sizes.append(psutil.Process().memory_info().rss)
                if capture == 0:
                    open(glob.glob("out/2*")[0] + "/notes.txt", "w").close()
        assert sizes[-1] - sizes[20] < 10e6, sizes[20::20]
        show(prof)
    """)
    assert states(result) == ["published"] * 200
    assert [manifest["steps"] for manifest in manifests()] == [[394], [396], [398]]
    assert len(traces()) == 4
    assert len(list(Path("out").rglob("notes.txt"))) == 1


def test_the_backlog_is_bounded():
    result = job("""
        from profiler.capture import publisher
        spawn, go = publisher.WorkerProcess, threading.Event()
        publisher.WorkerProcess = lambda *arguments: (go.wait(), spawn(*arguments))[1]
        with make(1, 2, every=4, repeat=4, top={"max_backlog_mb": 0.001}) as prof:
            loop(prof, 11), go.set()
            while prof._session._publisher.is_busy:
                time.sleep(0.01)
            loop(prof, 4)
        show(prof)
    """)
    assert states(result) == ["published", "skipped", "skipped", "published"]
    assert result.stderr.count("max_backlog_mb") == 1


def test_failed_exports_count_as_backlog_and_do_not_stop_the_publisher():
    result = job("""
        from profiler.capture import publisher
        def cannot_start(*_):
            raise OSError("no more processes")
        review, faults = publisher.Publisher._review, [1]
        publisher.WorkerProcess = cannot_start
        publisher.Publisher._review = lambda *arguments: 1 / 0 if faults and faults.pop() else review(*arguments)
        with make(1, 2, every=4, repeat=3, top={"max_backlog_mb": 0.001}) as prof:
            for _ in range(3):
                loop(prof, 4), prof._session._publisher.wait(60)
        show(prof)
    """)
    assert states(result) == ["failed", "failed", "skipped"]
    assert "could not be started" in shown(result)[1]["error"]


def test_step_inside_compiled_code_counts_and_never_recompiles():
    result = job("""
        prof = make(6, 8).start()
        @torch.compile(backend="eager")
        def train_step(x):
            y = model(x)
            prof.step()
            return y
        train_step(torch.ones(8))
        with torch._dynamo.config.patch(error_on_recompile=True):
            for _ in range(11):
                train_step(torch.ones(8))
        prof.stop(), show(prof)
    """)
    assert states(result) == ["published"]
    assert steps_in(traces()[0]) == [6, 7]
