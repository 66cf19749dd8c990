"""Calls the profiler in any order from any thread, in its own process so that a crash is an exit status."""

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from support import steps_in, traces

from profiler import Profiler
from profiler.capture import session

# Calls come one at a time here, so the recording thread would never get to make way.
session.MAKE_WAY_SECONDS = 0

# Torch 2.6 loses track of Python stacks when a thread's blocking call spans two captures.
KNOWN_CAUSES = ["another profiler", *(["Python replay stack is empty"] if torch.__version__ < "2.7" else [])]

threads = st.integers(0, 2)
delivered = 0


class Orders(RuleBasedStateMachine):
    @initialize(
        start=st.integers(0, 2),
        length=st.integers(1, 3),
        gap=st.integers(0, 2),
        level=st.sampled_from(["level0", "level2"]),
    )
    def build(self, start, length, gap, level):
        self.folder = tempfile.mkdtemp()
        window = {"start_step": start, "end_step": start + length, "every": length + gap, "level": level}
        self.prof = Profiler({"static_param": {"save_path": self.folder, "analyse_flag": False, **window}})
        self.pools = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
        self.ranges = []
        if gap < 2:  # Most runs should get as far as a window.
            self.prof.start(), self.step(2, start + 1)

    def on(self, thread, action, *arguments):
        return action(*arguments) if thread == 2 else self.pools[thread].submit(action, *arguments).result()

    @rule(thread=threads, step=st.integers(0, 3))
    def start(self, thread, step):
        assert self.on(thread, self.prof.start, step) is self.prof

    @rule(thread=threads, count=st.integers(1, 3))
    def step(self, thread, count):
        for _ in range(count):
            self.on(thread, lambda: (torch.ones(2).sum(), self.prof.step()))

    @rule(thread=threads)
    def stop(self, thread):
        self.on(thread, self.prof.stop)

    @rule(thread=threads)
    def restart(self, thread):
        self.stop(thread), self.start(thread, 0)

    @rule(thread=threads)
    def trigger(self, thread):
        self.on(thread, self.prof.trigger)

    @rule(thread=threads, is_ours=st.booleans())
    def open_or_close_range(self, thread, is_ours):
        if self.ranges:
            self.on(thread, self.ranges.pop().__exit__, None, None, None)
        else:
            self.ranges.append((self.prof.span if is_ours else torch.profiler.record_function)("range"))
            self.on(thread, self.ranges[-1].__enter__)

    @rule(thread=threads)
    def another_profiler(self, thread):
        def profile():
            try:
                with torch.profiler.profile() as other:
                    torch.ones(2)
            except RuntimeError as refusal:  # Older releases, while another thread records.
                assert "Can't disable Kineto" in str(refusal)
                return
            assert "aten::ones" in [event.name for event in other.events()]

        self.on(thread, profile)
        if torch.__version__ < "2.7":
            gc.collect()  # A profiler that torch refused looks as if it were running for as long as it exists.

    def teardown(self):
        global delivered
        if not hasattr(self, "prof"):
            return
        self.prof.stop()
        for pool in self.pools:
            pool.shutdown()
        self.prof.stop()
        assert not torch.autograd._profiler_enabled()
        captures = self.prof.captures
        assert all(capture.state not in ("recording", "exported") for capture in captures), captures
        errors = [capture.error for capture in captures if capture.state in ("failed", "skipped")]
        assert all(any(cause in error for cause in KNOWN_CAUSES) for error in errors), errors
        kept = [capture for capture in captures if capture.state in ("published", "partial")]
        assert sorted(capture.paths[0] for capture in kept) == sorted(map(str, traces(self.folder)))
        assert all(set(capture.steps) <= set(steps_in(capture.paths[0])) for capture in kept)
        delivered += len(kept)


if __name__ == "__main__":
    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Orders, settings=settings(max_examples=40, stateful_step_count=25, **options))
    print(delivered)
