"""A job's state and where its time goes, on a fake clock."""

import json
import shutil
import time
from pathlib import Path

import pytest
from fake_job import THREAD, FakeJob
from support import cli

from profiler import analyse
from profiler.common.stacks import Location
from profiler.records import journal
from profiler.records.attempt import Launch, Spent

SAVING = Location("/lib/python3.11/site-packages/torch/serialization.py", 9, "_save")
SCORE, POLL = Location("/project/train.py", 20, "score"), Location("/project/serve.py", 5, "poll")


class Training(FakeJob):
    def write(self, kind, name, value=0):
        self.journal.write(kind, name, self.journal.slots[journal.STEP], THREAD, self.now, value)

    def phase(self, name, seconds, frame=None):
        self.write(journal.PHASE_BEGINS, name)
        if name == journal.FORWARD and frame:
            self.write(journal.TIMER, journal.NO_GRAD)
        self.spend(seconds, *filter(None, [frame]))
        self.write(journal.PHASE_ENDS, name)

    def learn(self, steps, fetch=0.002):
        for _ in range(steps):
            self.phase(journal.LOADER, fetch), self.phase(journal.FORWARD, 0.048), self.phase(journal.BACKWARD, 0.05)
            self.step()

    def evaluate(self, batches, fetch=0.1):
        for _ in range(batches):
            self.phase(journal.LOADER, fetch), self.phase(journal.FORWARD, 0.1, SCORE)

    def save(self, seconds):
        self.spend(seconds, SAVING)
        self.write(journal.TIMER, journal.SAVE, round(seconds * 1e9))

    def new_epoch(self, seconds):
        self.write(journal.TIMER, journal.EPOCH_WITH_NEW_WORKERS)
        self.learn(1, fetch=0.002 + seconds)


def seconds_by_activity(clock):
    return {part.activity: round(clock.seconds_in(part.activity), 1) for part in clock.parts if part.seconds > 0.05}


def test_each_activity_gets_its_time_and_its_place():
    job = Training(job={"before_start": [Spent("startup", 3, detail="imports")]})
    job.spend(20, Location("/project/data.py", 8, "build_index"))
    for _ in range(3):
        job.learn(50), job.evaluate(10), job.save(1), job.new_epoch(2), job.learn(9)
    job.spend(4), job.learn(20)
    run = job.end()
    expected = {"startup": 23, "training": 20, "evaluation": 6, "checkpoint": 3, "first_batch": 6, "stall": 4}
    assert seconds_by_activity(run.wall_clock) == pytest.approx(expected, abs=0.25)
    assert (
        run.wall_clock.total_seconds
        == pytest.approx(62)
        == pytest.approx(sum(sum(one.values()) for one in run.wall_clock.slices), abs=0.2)
    )
    assert (run.findings[0].id, run.findings[0].where) == (
        "startup",
        "data.py:8 in build_index, from train.py:30 in main",
    )
    assert "persistent_workers" in {one.fix for one in run.findings} and "loader_workers" not in {
        one.fix for one in run.findings
    }
    printed = cli("analyse", "out").stdout
    assert printed.startswith("Of the job's 62 s, 32% went to steps that were kept.\n###################sss")


def test_a_slow_validation_loader_is_not_the_steps():
    job = Training()
    for _ in range(4):
        job.learn(30), job.evaluate(10, fetch=0.5)
    job.learn(5)
    assert [(one.id, one.cause) for one in job.end().findings] == [("stall", "validation")]


def test_passes_that_every_step_has_are_training():
    job = Training()
    for _ in range(30):
        job.evaluate(3), job.learn(1)
    assert seconds_by_activity(job.end().wall_clock) == {"training": 21}


@pytest.mark.parametrize("moves", [True, False])
def test_an_import_that_goes_on_is_no_hang(moves):
    job, importing = Training(hang_seconds=3), Location("<frozen importlib._bootstrap>", 1, "_find_and_load")
    for module in range(10):
        job.stack_below = [Location(f"/lib/python3.11/site-packages/large/part{module * moves}.py", 1, "<module>")]
        job.spend(1, importing)
    assert bool(job.events()) != moves


def test_a_long_evaluation_is_no_hang_and_a_stuck_one_is():
    job = Training(hang_seconds=3)
    job.learn(20), job.evaluate(100)
    assert not job.events()
    job.spend(5, SCORE)
    assert job.events() == [("hang", 20)]
    job.evaluate(10)
    (hang,) = job.end().ranks[0].hangs
    assert hang.ended_at - hang.began_at == pytest.approx(5, abs=0.6)


@pytest.mark.parametrize(
    ("frame", "bytes_a_second", "is_hang"),
    [(SAVING, 100, False), (SAVING, 0, True), (SCORE, 100, True), (SCORE, 1e6, False)],
)
def test_bytes_written_are_progress_but_a_log_is_not(frame, bytes_a_second, is_hang):
    job = Training(hang_seconds=4)
    job.written_bytes = lambda: int(job.now / 1e9 * bytes_a_second)
    job.learn(20), job.spend(20, frame)
    assert bool(job.events()) == is_hang


@pytest.mark.parametrize("stuck", [None, "in the model", "after the model", "on a lock"])
def test_a_server_is_hung_only_inside_a_request(stuck):
    job = Training(hang_seconds=3)
    for _ in range(20):
        job.phase(journal.FORWARD, 0.05, SCORE), job.step()
    if stuck == "on a lock":
        job.blocked_since = lambda _: 7
    elif stuck:
        job.write(journal.PHASE_BEGINS, journal.FORWARD)
        if stuck == "after the model":
            job.write(journal.PHASE_ENDS, journal.FORWARD)
    job.spend(10, POLL)
    assert job.events() == [("hang", 20)] * bool(stuck)


def test_a_stack_that_is_shown_has_the_users_line():
    job = Training(hang_seconds=3)
    job.learn(20)
    job.stack_below = [Location("/lib/python3.11/site-packages/deep.py", line, "call") for line in range(60)]
    job.spend(5, SCORE)
    assert "train.py:20 in score > ..." in " ".join(job.end().findings[0].evidence)


def attempt(name, began_seconds, dies=False, saves_after=(), steps=100, **described):
    folder = f"out/monitor/{name}/rank00000"
    began = {"began_ns": 10**12 + round(began_seconds * 1e9), "unix_offset_ns": int(time.time() - 5000) * 10**9}
    job = Training(job={"run": name, "monitor_folder": folder, **began, **described})
    for number in range(1, steps + 1):
        job.learn(1)
        if number in saves_after:
            job.save(2)
    job.died = "the job was killed by SIGKILL" if dies else None
    job.end()


def test_attempts_of_one_job_are_joined_and_other_runs_stay_apart():
    slurm = Launch(script="train.py", job_id="7")
    attempt("a", 0, dies=True, saves_after=[60], launch=slurm)
    attempt("b", 20, steps=50, launch=Launch(script="other.py", job_id="8"))
    attempt("c", 42, launch=slurm)
    summary = analyse("out")
    clock = summary.wall_clock
    assert [(one.run, one.state, one.steps_lost) for one in clock.attempts] == [
        ("a", "killed", 40),
        ("c", "finished", 0),
    ]
    assert seconds_by_activity(clock) == pytest.approx(
        {"training": 16, "lost": 4, "checkpoint": 2, "down": 30}, abs=1.1
    )
    assert [run.wall_clock and len(run.wall_clock.attempts) for run in summary.runs] == [None, 1, 2]
    (finding,) = [one for one in summary.runs[-1].findings if one.id == "lost_work"]
    assert "One failure does not tell how often to save" in finding.advice


def test_a_resumed_step_joins_attempts_and_a_damaged_one_is_a_gap():
    attempt("a", 0, dies=True)
    attempt("b", 20, dies=True, first_step=80)
    attempt("c", 40, first_step=150)
    assert [one.steps_lost for one in analyse("out").wall_clock.attempts] == [20, 30, 0]
    next(Path("out/monitor/b").glob("*/*.json")).write_text("{")
    clock = analyse("out").wall_clock
    assert [(one.run, one.last_step) for one in clock.attempts] == [("a", 100), ("b", None), ("c", 250)]
    assert [(part.activity, round(part.seconds)) for part in clock.parts if part.detail] == [("other", 30)]
    shutil.rmtree("out/monitor/b")
    assert len(analyse("out").wall_clock.attempts) == 1


def test_a_record_that_is_no_longer_written_is_silent_and_an_older_one_opens():
    attempt("a", 0)
    path = next(Path("out/monitor").glob("*/*/*.json"))
    record = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("ending", "spent")}
    for ended, state in ((None, "silent"), ("stop() was called", "finished"), ("the job ended with OSError", "failed")):
        path.write_text(json.dumps(record | {"format_version": 1, "ended": ended}))
        (run,) = analyse("out").runs
        assert (run.state, run.ranks[0].state, seconds_by_activity(run.wall_clock)) == (state, state, {"training": 10})
        assert ("has found no" in run.verdict) == (state == "finished")


def test_a_hang_inside_an_evaluation_is_a_stall():
    job = Training(hang_seconds=3)
    job.learn(30), job.evaluate(2), job.spend(20, SCORE), job.evaluate(3), job.learn(30)
    run = job.end()
    assert seconds_by_activity(run.wall_clock) == pytest.approx({"training": 6, "evaluation": 1, "stall": 20}, abs=0.6)
    assert [one.message for one in run.findings] == ["The job hung at train.py:20 in score, and went on."]


def test_a_resumed_job_that_does_not_say_so_is_told_how():
    attempt("a", 0, dies=True, saves_after=[60]), attempt("b", 20)
    assert "If it resumes a, call start(step=...)" in analyse("out").runs[-1].warnings[0]
