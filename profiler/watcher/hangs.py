"""Notice a job that makes no progress, and note where this rank stands. Analysis sets the ranks' notes side by side."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from profiler.common.logs import log
from profiler.common.ranks import said_by_rank
from profiler.common.stacks import Stack, pack, path_in_torch
from profiler.records.journal import STEP, STEP_BEGAN, THREAD
from profiler.records.journal_notes import (
    AllStacks,
    JobDescription,
    LastStep,
    LogLine,
    Message,
    News,
    Note,
    Question,
    StackSample,
)
from profiler.records.monitor_record import QUIET_STATES, Call, Hang
from profiler.watcher.accounts import Accounts
from profiler.watcher.job_process import Process
from profiler.watcher.progress import Suspensions
from profiler.watcher.record_files import RecordFiles
from profiler.watcher.samples import Spot

_MAX_HANGS = 8
# A job that does not give its stacks in this time cannot run Python. Its collectives take longer to read.
_STACKS_NS, _COLLECTIVES_NS = 1_000_000_000, 3_000_000_000


@dataclass
class _Suspicion:
    """A job that has been quiet for hang_seconds, while the job's answers are awaited."""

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
        self._open_since = 0
        self.group_timeout: float | None = None
        self._blocked: tuple[int, int | None] = (0, None)
        """When the job last made progress, and what `blocked_since` said once it had been quiet for a while."""
        self.is_quiet = self.is_at_work = self.a_peer_is_at_work = self._is_stopping = False
        """It has made no progress for half of the limit. Or it has, in a step that is longer than that."""

    @property
    def is_hanging(self) -> bool:
        return self._open is not None and self._open.state not in QUIET_STATES

    @property
    def awaits_an_answer(self) -> bool:
        return self._suspicion is not None

    def update(self, now: int, notes: list[Note], calls: list[Call] | None, is_over: bool) -> bool:
        """`calls` is where the rank stands, if it has just said so. Returns whether a hang has been noted."""
        self._is_stopping |= any(isinstance(note, LastStep) for note in notes)
        step, began, is_new = self._words[STEP], self._latest_progress(now, calls), False
        if suspicion := self._suspicion:
            answers = [note for note in notes if isinstance(note, AllStacks) and note.sample.step == suspicion.step]
            suspicion.stacks = suspicion.stacks or next(iter(answers), None)
            suspicion.calls = suspicion.calls if calls is None else calls
            is_new = is_over or step != suspicion.step or self._has_heard_enough(suspicion, now)
            if now - began <= self._limit_ns and step == suspicion.step:
                self._suspicion, is_new = None, False
            elif is_new:
                suspicion.began = began if step == suspicion.step else suspicion.began
                self._open_since = suspicion.began
                self._suspicion = None
                self._note_hang(suspicion, now, may_look=step == suspicion.step and not is_over)
        if hang := self._open:
            has_resumed = hang.state == "suspended" and not self._suspensions.is_suspended and not is_over
            if hang.step != step or has_resumed or (self._open_since < began and now - began <= self._limit_ns):
                end = next((one.end for one in reversed(self._accounts.log.kept) if one.step == hang.step), began)
                hang.ended_at, self._open = self._job.unix_seconds(now if has_resumed else end), None
                self._accounts.has_news = True
        elif not (self._suspicion or is_over or self._is_stopping):
            is_new = self._look_for_hang(step, began, now)
        return is_new

    def note_script_end(self, at: int) -> None:
        """A script that has come to its own end is not hung. It has worked on after its last step, or waited."""
        if hang := self._open:
            self._open = None
            hang.ended_at = self._job.unix_seconds(at)

    @property
    def _limit_ns(self) -> float:
        return max(self._job.hang_seconds(self.group_timeout) * 1e9, self._accounts.pace.threshold or 0)

    def _latest_progress(self, now: int, calls: list[Call] | None) -> int:
        progress, step_began, limit = self._accounts.progress, self._words[STEP_BEGAN], self._limit_ns
        progress.note(step_began)
        for call in calls or ():
            progress.note(min(int(call.at * 1e9) - self._job.unix_offset_ns, now))
        if now - progress.at > limit / 8:
            progress.look_at_files(now)
        self.is_quiet = now - progress.at > limit / 2
        self.is_at_work = progress.at - step_began > limit / 2 and now - progress.at <= limit
        if self.is_quiet and self._blocked[0] != progress.at:
            self._blocked = (progress.at, self._process.blocked_since(self._job.native_thread))
        return progress.at

    def _look_for_hang(self, step: int, began: int, now: int) -> bool:
        limit = self._limit_ns
        if now - began <= limit:
            return False
        self._accounts.count()
        if self._suspensions.is_suspended:
            # That is no hang, but other ranks may be waiting for this one.
            hang = self._hang_at(step, began, now, self._accounts.places.latest)
            self._keep(replace(hang, state="suspended"))
            self._open_since = began
            return True
        latest = self._accounts.places.latest
        if (
            self.a_peer_is_at_work
            and latest
            and latest.stack
            and (self._accounts.log.on_device or self._accounts.places.spot_of(latest).activity == "peers")
        ):
            self._accounts.progress.note(now - int(limit / 2))
            return False
        if self._suspensions.running_ns(began, now) > limit:
            self._suspicion = _Suspicion(step, began, now, self._accounts.places.latest)
            self._send(Question("stacks"))
            if self._job.world_size > 1:
                self._send(Question("standing"))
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
            sample = StackSample(step, now, 0, 0, pack(stacks[self._words[THREAD]]), False)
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
        if self._accounts.log.on_device and self._job.world_size > 1 and hang.state in ("own", "peers", "native"):
            hang.state = _state_beside_a_device(hang, suspicion.stacks.sample if suspicion.stacks else None)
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
            self._accounts.progress.note_hang(began)
            self._accounts.add_incident("a hang", step, hang.calls)
            self._tell(hang, text)

    def _hang_at(self, step: int, began: int, now: int, sample: StackSample | None) -> Hang:
        hang = Hang(step, "", "", began_at=self._job.unix_seconds(began), noticed_at=self._job.unix_seconds(now))
        if sample and sample.stack:
            spot = self._accounts.places.spot_of(sample)
            state = (
                "peers" if spot.activity == "peers" else "idle" if self._awaits_a_request(spot, sample.stack) else "own"
            )
            return replace(hang, where=spot.where, stack=spot.stack, state=state)
        if sample is None:
            return replace(hang, where="a place that was not sampled")
        # A server's thread ends with its request.
        return replace(hang, where="a thread that has ended", state="own" if self._accounts.log.has_trained else "idle")

    def _awaits_a_request(self, spot: Spot, stack: Stack) -> bool:
        """A queue, a socket or an event loop says so itself. Any other wait counts between two requests."""
        steps = self._accounts.timeline.steps
        if (
            self._accounts.log.has_trained
            or steps.is_in_forward
            or any(path_in_torch(frame.file) for frame in stack[-8:])
        ):
            return False
        if spot.activity == "idle" or not steps.has_served or steps.has_begun_work:
            return spot.activity == "idle"
        # One long sleep, or a wait for a lock, can be ended by no request. A loop that polls can.
        blocked = (
            self._process.blocked_since(self._job.native_thread) if self._words[THREAD] == self._job.thread else None
        )
        return blocked is None or blocked != self._blocked[1] or stack[-1].file.endswith("/threading.py")

    def _keep(self, hang: Hang) -> None:
        """An idle rank is noted too, since others may be waiting for it."""
        earlier = [one for one in self._record.hangs if one.state not in QUIET_STATES or self._job.world_size > 1]
        last = earlier[-1] if earlier else None
        # One sign of life does not make two hangs of one. A child that ends, for one, adds its writes to the job's.
        if last and (last.step, last.where, last.ended_at) == (hang.step, hang.where, hang.began_at):
            hang.began_at = earlier.pop().began_at
        self._open, self._record.hangs = hang, [*earlier[1 - _MAX_HANGS :], hang]

    def _tell(self, hang: Hang, stacks: str) -> None:
        hang.file, seconds = f"hang-step{hang.step}.txt", hang.noticed_at - hang.began_at
        place, hint = f"at {hang.where}", "The job is left running."
        if hang.stack_age_seconds is not None:
            place = f"and was last seen {hang.stack_age_seconds:.0f} s ago, {place}"
            stacks = f"The last sample, {hang.stack_age_seconds:g} s old. Install py-spy to see all threads.\n{stacks}"
        message = f"Step {hang.step} has made no progress for {seconds:.0f} s, {place}."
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


def _state_beside_a_device(hang: Hang, sample: StackSample | None) -> str:
    """A host waits for its device in many forms, so only an unfinished collective shows that the rank waits."""
    if hang.calls:
        return "peers" if any(call.is_pending for call in hang.calls) else "native" if hang.state == "native" else "own"
    # Without a flight recorder, only a rank that is loading data is sure not to wait.
    is_loading = sample is not None and any(
        path_in_torch(frame.file).startswith("utils/data/") for frame in sample.stack
    )
    return "own" if is_loading else "peers"


def _as_text(stacks: dict[int, Stack]) -> str:
    return "\n".join(
        f"Thread {thread}:\n"
        + "".join(f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in stack)
        for thread, stack in stacks.items()
    )
