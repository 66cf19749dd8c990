"""Bursts of steps with other work between them, and the evidence for an evaluation, on a fake clock."""

import pytest
import torch
from fake_job import THREAD, FakeJob

from profiler.capture.clock import StepClock
from profiler.capture.collectors.phases import time_forward
from profiler.common.stacks import Location
from profiler.records import journal
from profiler.records.attempt import Spent

COLLECT = Location("/project/train.py", 20, "collect")
SIMULATE = Location("/project/world.py", 7, "simulate")
LIBRARY = "/env/lib/python3.11/site-packages/agents/ppo.py"
BATCH = 64


class Learner(FakeJob):
    def write(self, kind, name, value=0):
        self.journal.write(kind, name, self.journal.slots[journal.STEP], THREAD, self.now, value)

    def forward(self, elements, flags):
        self.write(journal.MODEL_INPUT, flags, elements)
        self.write(journal.PHASE_BEGINS, journal.FORWARD)
        if not flags & journal.WITH_GRADIENTS:
            self.write(journal.TIMER, journal.NO_GRAD)
        self.write(journal.PHASE_ENDS, journal.FORWARD)

    def fetch(self):
        self.write(journal.PHASE_BEGINS, journal.LOADER)
        self.write(journal.PHASE_ENDS, journal.LOADER)

    def learn(self, seconds=0.01):
        self.forward(BATCH, journal.WITH_GRADIENTS)
        self.write(journal.PHASE_BEGINS, journal.BACKWARD)
        self.spend(seconds)
        self.write(journal.PHASE_ENDS, journal.BACKWARD)

    def update(self, steps, seconds=0.01):
        for _ in range(steps):
            self.learn(seconds)
            self.step()

    def run_model(self, elements=1, flags=0, has_loader=False, frame=COLLECT, below=(SIMULATE,)):
        """Spend 2 s in 20 passes without gradients."""
        self.stack_below = list(below)
        for _ in range(20):
            if has_loader:
                self.fetch()
            self.forward(elements, flags)
            self.spend(0.1, frame)
        self.stack_below = []


def activities(run):
    return {part.activity for part in run.wall_clock.parts if part.seconds > 0.05}


@pytest.mark.parametrize("burst", [2, 16, 40])
@pytest.mark.parametrize("flags", [0, journal.IN_EVAL_MODE])
def test_rollouts_are_named_and_belong_to_the_mean_step(burst, flags):
    job = Learner()
    for _ in range(10):
        job.run_model(flags=flags)
        job.update(burst)
    run = job.end()
    (finding,) = run.findings
    assert (finding.id, finding.location) == ("between_steps", SIMULATE)
    assert f"bursts of {burst} steps" in finding.message
    assert "train.py in collect" in finding.message
    assert run.step_us == pytest.approx(2e6 / burst + 1e4, rel=0.01)
    assert finding.share == pytest.approx(2 / (2 + burst * 0.01), abs=0.01)
    assert activities(run) == {"training"}
    assert (run.ranks[0].slow_step_count, job.events()) == (0, [])


def test_a_librarys_rollouts_are_named_by_its_function():
    job = Learner()
    learn = Location(LIBRARY, 5, "learn")
    call = Location("/project/train.py", 10, "train")
    for _ in range(3):
        job.run_model(frame=call, below=[learn, Location(LIBRARY, 9, "collect_rollouts")])
        job.stack_below = [learn, Location(LIBRARY, 30, "update")]
        job.update(20)
    (finding,) = job.end().findings
    assert "(agents: collect_rollouts)" in finding.message
    assert finding.location == call
    assert "costliest line" not in finding.message


@pytest.mark.parametrize(
    ("comes_first", "passes", "is_evaluation"),
    [
        (False, {"has_loader": True}, True),
        (True, {"has_loader": True, "flags": journal.IN_EVAL_MODE}, True),
        (False, {"elements": BATCH}, True),
        (False, {"elements": 10 * BATCH, "flags": journal.IN_EVAL_MODE}, True),
        (True, {"elements": BATCH, "flags": journal.IN_EVAL_MODE}, True),
        # Training that began with random actions, as many environments as a batch has rows, and a loader of prompts.
        (False, {"flags": journal.IN_EVAL_MODE}, False),
        (True, {"elements": BATCH}, False),
        (True, {"has_loader": True}, False),
    ],
)
def test_passes_are_an_evaluation_only_on_evidence(comes_first, passes, is_evaluation):
    job = Learner()
    if comes_first:
        job.run_model(**passes)
    for _ in range(3):
        job.update(30)
        job.run_model(**passes)
    job.update(30)
    run = job.end()
    (finding,) = run.findings
    assert finding.fix == ("validate_less_often" if is_evaluation else "speed_up_between_steps")
    assert ("evaluation" in activities(run)) == is_evaluation
    assert finding.gain_high_us < run.step_us


def test_a_stall_among_rollouts_is_still_a_slow_step():
    job = Learner()
    for cycle in range(4):
        job.run_model()
        job.update(20)
        if cycle == 2:
            job.spend(1, Location("/project/train.py", 50, "upload"))
        job.update(20)
    run = job.end()
    assert [finding.id for finding in run.findings] == ["between_steps", "stall"]
    assert [slow.where for slow in run.ranks[0].slow_steps] == ["train.py:50 in upload"]


def test_a_step_that_also_trains_a_generator_is_not_slow():
    job = Learner()
    for _ in range(20):
        job.update(4, seconds=0.05)
        job.learn(seconds=0.1)
        job.update(1, seconds=0.05)
    run = job.end()
    assert (run.findings, run.ranks[0].slow_step_count, activities(run)) == ([], 0, {"training"})
    assert run.step_us == pytest.approx(70_000, rel=0.01)


def test_a_watcher_that_is_started_again_counts_each_rollout_once():
    job = Learner(flush_seconds=1)
    for cycle in range(6):
        job.run_model()
        job.update(200)
        if cycle == 2:
            job.start_watcher()
    run = job.end()
    assert run.step_us == pytest.approx(20_000, rel=0.01)
    assert run.findings[0].share == pytest.approx(0.5, abs=0.01)


def test_a_job_that_never_steps_has_only_its_imports_as_start_up():
    job = Learner(job={"before_start": [Spent("startup", 2, detail="imports"), Spent("startup", 5, "job.py:3 in f")]})
    job.run_model()
    run = job.end()
    clock = run.wall_clock
    assert (clock.seconds_in("startup"), clock.seconds_in("other")) == pytest.approx((2, 7))
    assert sum(time_slice.get("other", 0) for time_slice in clock.slices) == pytest.approx(7, abs=0.1)
    assert run.findings == []


def test_the_job_notes_how_its_model_is_called_whenever_that_changes():
    entries = []
    clock = StepClock()
    clock.write = lambda kind, name, _step, _thread, _time, value: entries.append((kind, name, value))
    model = torch.nn.Linear(4, 4)
    undo = time_forward(model, clock)
    try:
        model(torch.ones(8, 4))
        model(input=torch.ones(8, 4))
        with torch.no_grad():
            model.eval()(torch.ones(4))
    finally:
        undo()
    inputs = [(flags, elements) for kind, flags, elements in entries if kind == journal.MODEL_INPUT]
    assert inputs == [(journal.WITH_GRADIENTS, 32), (journal.IN_EVAL_MODE, 4)]


def test_a_first_step_with_many_backward_passes_is_no_start_up():
    job = Learner()
    for _ in range(100):
        job.learn(0.1)
    job.step()
    run = job.end()
    assert run.wall_clock.seconds_in("training") == pytest.approx(10, abs=0.3)
    assert run.findings == []


def test_the_calls_of_a_recurrent_cell_are_no_evaluation():
    job = Learner()
    for _ in range(3):
        job.update(20)
        job.run_model(BATCH, journal.WITH_GRADIENTS)
    job.update(20)
    assert "evaluation" not in activities(job.end())
