"""Notice a step that does not end, and note where this rank stands. Analysis sets the ranks' notes side by side."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from profiler.logs import log
from profiler.ranks import said_by_rank
from profiler.store.journal import STEP, STEP_BEGAN, THREAD
from profiler.store.journal_notes import AllStacks, JobDescription, LogLine, Message, News, Note, Question, StackSample
from profiler.store.monitor_record import QUIET_STATES, Call, Hang
from profiler.user_code import Stack
from profiler.watcher.accounts import Accounts
from profiler.watcher.job_process import Process
from profiler.watcher.record_files import RecordFiles
from profiler.watcher.suspensions import Suspensions

_MOST_HANGS = 8
# A job that does not give its stacks in this time cannot run Python. Its collectives take longer to read.
_STACKS_NS, _COLLECTIVES_NS = 1_000_000_000, 3_000_000_000


@dataclass
class _Suspicion:
    """A step that has reached hang_seconds, while the job's answers are awaited."""

    step: int
    began: int
    asked_at: int
    last_sample: StackSample | None
    stacks: AllStacks | None = None
    calls: list[Call] | None = None


class Hangs:
    def __init__(
        self,
        job: JobDescription,
        accounts: Accounts,
        words: memoryview,
        process: Process,
        suspensions: Suspensions,
        files: RecordFiles,
        send: Callable[[Message], bool],
    ) -> None:
        self._job, self._accounts, self._record, self._words = job, accounts, accounts.record, words
        self._process, self._suspensions, self._files, self._send = process, suspensions, files, send
        self._open = next((hang for hang in self._record.hangs[-1:] if hang.ended_at is None), None)
        self._suspicion: _Suspicion | None = None

    @property
    def is_hanging(self) -> bool:
        return self._open is not None and self._open.state not in QUIET_STATES

    @property
    def awaits_an_answer(self) -> bool:
        return self._suspicion is not None

    def update(self, now: int, notes: list[Note], calls: list[Call] | None, is_over: bool) -> bool:
        """`calls` is where the rank stands, if it has just said so. Returns whether a hang has been noted."""
        step, began = self._words[STEP], self._words[STEP_BEGAN]
        is_new = False
        if suspicion := self._suspicion:
            answers = [note for note in notes if isinstance(note, AllStacks) and note.sample.step == suspicion.step]
            suspicion.stacks = suspicion.stacks or next(iter(answers), None)
            suspicion.calls = suspicion.calls if calls is None else calls
            is_new = is_over or step != suspicion.step or self._has_heard_enough(suspicion, now)
            if is_new:
                self._suspicion = None
                self._note_hang(suspicion, now, may_look=step == suspicion.step and not is_over)
        if hang := self._open:
            has_resumed = hang.state == "suspended" and not self._suspensions.is_suspended and not is_over
            if hang.step != step or has_resumed:
                end = next((one.end for one in reversed(self._accounts.log.kept) if one.step == hang.step), began)
                hang.ended_at, self._open = self._job.unix_seconds(now if has_resumed else end), None
                self._accounts.has_news = True
        elif not (self._suspicion or is_over or step == self._accounts.ignored.latest_step):
            is_new = self._look_for_hang(step, began, now)
        return is_new

    def _look_for_hang(self, step: int, began: int, now: int) -> bool:
        limit = max(self._job.monitor.hang_seconds * 1e9, self._accounts.pace.threshold or 0)
        if now - began <= limit:
            return False
        self._accounts.count()
        if self._suspensions.is_suspended:
            # That is no hang, but other ranks may be waiting for this one.
            hang = self._hang_at(step, began, now, self._accounts.places.latest)
            self._keep(replace(hang, state="suspended"))
            return True
        if self._suspensions.running_ns(began, now) > limit:
            self._suspicion = _Suspicion(step, began, now, self._accounts.places.latest)
            self._send(Question("stacks"))
            if self._job.world_size > 1:
                self._send(Question("collectives"))
        return False

    def _has_heard_enough(self, suspicion: _Suspicion, now: int) -> bool:
        waited = self._suspensions.running_ns(suspicion.asked_at, now)
        if suspicion.stacks is None:
            return waited > _STACKS_NS
        return self._job.world_size == 1 or suspicion.calls is not None or waited > _COLLECTIVES_NS

    def _note_hang(self, suspicion: _Suspicion, now: int, may_look: bool) -> None:
        step, began = suspicion.step, suspicion.began
        if suspicion.stacks:
            hang, text = self._hang_at(step, began, now, suspicion.stacks.sample), suspicion.stacks.text
        elif may_look and (stacks := self._process.stacks()).get(self._words[THREAD]):
            sample = StackSample(step, now, 0, 0, stacks[self._words[THREAD]], False)
            hang, text = replace(self._hang_at(step, began, now, sample), state="native"), _as_text(stacks)
        else:
            last = suspicion.last_sample
            hang, text = (
                self._hang_at(step, began, now, last),
                _as_text({self._words[THREAD]: last.stack if last else []}),
            )
            hang.stack_age_seconds = round((now - (last.at if last else began)) / 1e9, 1)
            # A step that ends before the job could answer says nothing of the GIL.
            hang.state = "native" if may_look else hang.state
        hang.calls = suspicion.calls or []
        # A server's other ranks wait for the next request to be passed on to them.
        pending = {call.operation for call in hang.calls if call.is_pending}
        if (
            hang.state == "peers"
            and not self._accounts.log.has_trained
            and pending
            and pending <= {"broadcast", "recv"}
        ):
            hang.state = "listening"
        self._keep(hang)
        if hang.state not in QUIET_STATES:
            self._accounts.add_incident("a hang", step, hang.calls)
            self._tell(hang, text)

    def _hang_at(self, step: int, began: int, now: int, sample: StackSample | None) -> Hang:
        hang = Hang(step, "", "", began_at=self._job.unix_seconds(began), noticed_at=self._job.unix_seconds(now))
        if sample and sample.stack:
            spot = self._accounts.places.spot_of(sample)
            state = "own" if spot.activity in ("checkpoint", "compile") else spot.activity
            return replace(hang, where=spot.where, stack=spot.stack, state=state)
        if sample is None:
            return replace(hang, where="a place that was not sampled")
        # A server's thread ends with its request.
        return replace(hang, where="a thread that has ended", state="own" if self._accounts.log.has_trained else "idle")

    def _keep(self, hang: Hang) -> None:
        """An idle rank is noted too, since others may be waiting for it."""
        earlier = [one for one in self._record.hangs if one.state not in QUIET_STATES or self._job.world_size > 1]
        self._open, self._record.hangs = hang, [*earlier[1 - _MOST_HANGS :], hang]

    def _tell(self, hang: Hang, stacks: str) -> None:
        hang.file, seconds = f"hang-step{hang.step}.txt", hang.noticed_at - hang.began_at
        place, hint = f"at {hang.where}", "The job is left running."
        if hang.stack_age_seconds is not None:
            place = f"and was last seen {hang.stack_age_seconds:.0f} s ago, {place}"
            stacks = f"The last sample, {hang.stack_age_seconds:g} s old. Install py-spy to see all threads.\n{stacks}"
        message = f"Step {hang.step} has run for {seconds:.0f} s, {place}."
        if hang.state == "peers":
            message = f"Step {hang.step} has waited for other ranks for {seconds:.0f} s, {place}."
            hint = "To see for which, run profiler status."
        self._files.write_stacks(hang.file, stacks)
        line = said_by_rank(
            self._job.rank, self._job.world_size, f"{message} {hint} All stacks: {self._files.folder / hang.file}"
        )
        if hang.state == "native":
            log.warning("%s", line)  # The job's own logger cannot run.
        else:
            self._send(LogLine(logging.WARNING, line))
        self._send(News("hang", hang.step, message, hang.where))


def _as_text(stacks: dict[int, Stack]) -> str:
    return "\n".join(
        f"Thread {thread}:\n"
        + "".join(f'  File "{file}", line {line}, in {function}\n' for file, line, function in stack)
        for thread, stack in stacks.items()
    )
