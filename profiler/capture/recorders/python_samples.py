"""Sample the Python stack of the thread that steps, for as long as a window records."""

import random
import threading
import time

from profiler.capture.process.frames import current_frames, lines_of, own_frame
from profiler.capture.process.switch_interval import SwitchInterval
from profiler.capture.sampling.other_threads import OtherThreads
from profiler.capture.sampling.stack_tree import StackTree
from profiler.capture.torch_compat.loader_workers import Wait, WorkerStacks, awaited_loader
from profiler.logs import log
from profiler.store.places import printable
from profiler.store.samples import NO_STACK, BusyThread, LoaderWait, Samples

_INTERVAL_NS = 5_000_000
# The interval is at least this many times what a sample costs, which grows with the threads and the depth of the stack.
_TIMES_ITS_COST = 60
_SHORT_WAIT_NS = 2_000_000
# Each sample hands the interpreter lock on, which would relieve a job that is short of it.
_TIMES_THE_HOLD_UP = 5
# After this many samples, and again after each as many more, the interval doubles.
_SAMPLES_AT_ONE_RATE = 2000
_JOIN_SECONDS = 1.0


class PythonSampler:
    """Begins when it is made, on the thread that it samples."""

    def __init__(self) -> None:
        self._stepping, self._tree = threading.get_ident(), StackTree()
        self._others, self._workers, self._switch_interval = OtherThreads(), WorkerStacks(), SwitchInterval()
        self._samples = Samples(began_ns=time.time_ns(), loop_stack=self._tree.add(lines_of(own_frame())))
        # A held lock is much cheaper to wait on than an Event.
        self._ending, self._has_ended = threading.Lock(), False
        self._ending.acquire()
        self._thread = threading.Thread(target=self._run, name="profiler-sampler", daemon=True)
        self._thread.start()

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._ending.release()
            self._thread.join(_JOIN_SECONDS)

    def leave_in_child(self) -> None:
        self._switch_interval.restore()

    def take(self) -> Samples:
        self._samples.stacks = self._tree.stored()
        return self._samples

    def _run(self) -> None:
        # Uneven intervals keep the samples from falling into step with the job. The job's own generator is left alone.
        jitter, interval, cost = random.Random(0), float(_INTERVAL_NS), 0.0
        try:
            self._others.busiest(self._stepping, 0)
            self._switch_interval.shorten()
            used, covered = time.thread_time_ns(), float(time.perf_counter_ns())
            due = covered + interval
            while not self._ending.acquire(timeout=max(due - time.perf_counter_ns(), 0) / 1e9):
                now, before = time.perf_counter_ns(), covered
                waited = now - due
                # The times that are due never depend on when the lock was won, or samples would follow native calls.
                while due <= now or covered == before:
                    covered, due = due, due + interval * jitter.uniform(0.5, 1.5)
                is_held_up = self._sample(waited, int(covered - before))
                spent, used = time.thread_time_ns() - used, time.thread_time_ns()
                # A long wait for the lock uses this thread's time, and none of the job's.
                if waited < _SHORT_WAIT_NS:
                    cost += (spent - cost) / (4 if cost else 1)
                usual = _INTERVAL_NS << len(self._samples.stack) // _SAMPLES_AT_ONE_RATE
                interval = max(usual, _TIMES_ITS_COST * cost, _TIMES_THE_HOLD_UP * _INTERVAL_NS * is_held_up)
        except Exception:
            log.debug("Sampling stacks failed. The capture goes on without it.", exc_info=True)
        finally:
            self._switch_interval.restore()
            self._workers.close()

    def _sample(self, waited_ns: float, weight_ns: int) -> bool:
        """Returns whether another thread keeps the interpreter lock from the sampled one."""
        samples, number = self._samples, len(self._samples.stack)
        now, frames = time.time_ns(), current_frames()
        stack = self._tree.add(lines_of(frames.get(self._stepping)))
        samples.after_ns.append(now - samples.began_ns)
        samples.weight_ns.append(weight_ns)
        samples.stack.append(stack)
        if rival := self._others.busiest(self._stepping, waited_ns):
            stack = self._tree.add(lines_of(frames.get(rival.thread.ident or 0)))
            samples.busy_threads.append(BusyThread(number, printable(rival.thread.name), stack, *rival[1:]))
            self._switch_interval.restore()
        elif not samples.busy_threads or number - samples.busy_threads[-1].sample > 10:
            self._switch_interval.shorten()
        # A frame that has returned keeps its variables alive for as long as we hold it.
        loader = awaited_loader(frames.get(self._stepping))
        del frames
        if loader:
            self._note(number, self._workers.ask(loader))
        return bool(rival and rival.held_up_ns)

    def _note(self, number: int, wait: Wait) -> None:
        waits, stack = self._samples.loader_waits, self._tree.add(wait.lines)
        # A worker inside native code answers when that returns, still on the same line.
        for earlier in reversed(waits if stack != NO_STACK else ()):
            if earlier.stack != NO_STACK or earlier.batch != wait.batch:
                break
            earlier.stack = stack
        waits.append(LoaderWait(number, wait.batch, wait.workers, wait.busy_workers, stack))
