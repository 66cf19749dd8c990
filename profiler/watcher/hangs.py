"""Notice a job that makes no progress, and note where this rank stands.

A job that has been quiet for too long is first a suspicion, while it is asked for its stacks and its collectives. It is
noted as a hang once it has answered, or has failed to. Analysis sets the ranks' notes side by side.

A rank's "standing" is its last and its first pending collective in each group. `Hang.state` lists what it can be doing.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from profiler.common.logs import log
from profiler.common.ranks import with_rank_prefix
from profiler.common.stacks import Stack, pack, path_in_torch
from profiler.common.waits import wait_in_frames
from profiler.records.journal import STEP, STEP_BEGAN, THREAD, WELL_UNTIL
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
from profiler.watcher.idle_helpers import awaits_a_task, is_idle_thread_of_ray
from profiler.watcher.job_process import Process
from profiler.watcher.progress import Suspensions
from profiler.watcher.record_files import RecordFiles
from profiler.watcher.signs_of_work import WorkWatch
from profiler.watcher.standstill import StandstillWatch

# This bounds the record's size.
_MAX_HANGS = 8
# A job that does not give its stacks in this time cannot run Python. Its collectives take longer to read.
_STACKS_TIMEOUT_NS = 1_000_000_000
_COLLECTIVES_TIMEOUT_NS = 3_000_000_000
# A job pauses once it has made no progress for this time, or this share of the limit. Other signs are looked for then.
_PAUSE_NS = 1_000_000_000
_PAUSE_SHARE = 1 / 8
# After this share of the limit it counts as quiet.
_QUIET_SHARE = 1 / 2
# A thread with torch in this many of its innermost frames is not waiting for a request.
_INNER_FRAMES = 8
# A server's other ranks wait in these for the next request to be passed on to them.
_LISTENING_OPERATIONS = {"broadcast", "recv"}
# These wait for a child to end, though they do it as a server waits for a request.
_JOINING_FUNCTIONS = {"join", "communicate"}


@dataclass
class _Suspicion:
    """A job that has been quiet for hang_seconds, while its answers are awaited."""

    step: int
    began_ns: int
    asked_ns: int
    last_sample: StackSample | None
    stacks: AllStacks | None = None
    calls: list[Call] | None = None


class HangWatch:
    """Notes the hangs of one rank in its record, and tells the job of them."""

    def __init__(
        self,
        job: JobDescription,
        accounts: Accounts,
        slots: memoryview,
        process: Process,
        suspensions: Suspensions,
        files: RecordFiles,
        send: Callable[[Message], bool],
    ) -> None:
        self.is_quiet = False
        """The job has made no progress for half of the limit."""
        self.is_at_work = False
        """The job makes progress, in a step that is longer than half of the limit."""
        self.a_peer_is_at_work = False
        self.group_timeout: float | None = None
        self._job = job
        self._accounts = accounts
        self._record = accounts.record
        self._parser = accounts.parser
        self._slots = slots
        self._process = process
        self._suspensions = suspensions
        self._files = files
        self._send = send
        self._work = WorkWatch(job, slots, accounts.parser, accounts.progress, process)
        self._standstill = StandstillWatch(job, accounts, slots, process, self._awaits_a_request)
        self._latest_sample: StackSample | None = None
        self._is_stopping = False
        self._suspicion: _Suspicion | None = None
        self._open_hang: Hang | None = None
        self._open_since_ns = 0
        # A watcher before this one may have left a hang open.
        if self._record.hangs and self._record.hangs[-1].ended_at is None:
            self._open_hang = self._record.hangs[-1]
        # These are the job's last progress when it fell quiet, and what `Process.blocked_since` said then.
        self._quiet_since_ns = 0
        self._blocked_when_quiet: int | None = None

    @property
    def is_hanging(self) -> bool:
        return self._open_hang is not None and self._open_hang.state not in QUIET_STATES

    @property
    def awaits_an_answer(self) -> bool:
        return self._suspicion is not None

    def update(self, now: int, notes: list[Note], calls: list[Call] | None, has_ended: bool) -> bool:
        """Look at the job's progress, and return whether a new hang has been noted.

        `calls` is where the rank stands among its collectives, if it has just said so.
        """
        self._take_notes(notes)
        step = self._slots[STEP]
        progress_ns = self._update_progress(now, calls, has_ended)
        self._update_standstill(progress_ns, now, has_ended)
        is_new_hang = False
        if self._suspicion:
            _take_answers(self._suspicion, notes, calls)
            is_new_hang = self._settle_suspicion(self._suspicion, step, progress_ns, now, has_ended)
        if self._open_hang:
            self._close_if_over(self._open_hang, step, progress_ns, now, has_ended)
        elif not (self._suspicion or has_ended or self._is_stopping):
            is_new_hang = self._look_for_hang(step, progress_ns, now)
        return is_new_hang

    def note_script_end(self, time_ns: int) -> None:
        """End an open hang. A script that comes to its own end has worked on after its last step, or has waited."""
        self._standstill.end_pause()
        if self._open_hang:
            self._open_hang.ended_at = self._job.unix_seconds(time_ns)
            self._open_hang = None

    @property
    def _limit_ns(self) -> float:
        """How long the job may go without progress."""
        return max(self._job.hang_seconds(self.group_timeout) * 1e9, self._accounts.pace.slow_ns or 0)

    def _take_notes(self, notes: list[Note]) -> None:
        for note in notes:
            if isinstance(note, LastStep):
                self._is_stopping = True
            elif isinstance(note, StackSample):
                self._latest_sample = note
                self._work.take_sample(note)
                self._standstill.take_sample(note)

    def _is_pausing(self, progress_ns: int, now: int) -> bool:
        return now - progress_ns > min(_PAUSE_NS, _PAUSE_SHARE * self._limit_ns)

    def _update_standstill(self, progress_ns: int, now: int, has_ended: bool) -> None:
        """Look for a standstill. A job that has ended in one keeps it in its record."""
        self._slots[WELL_UNTIL] = progress_ns + self._standstill.long_step_ns
        if not self._is_pausing(progress_ns, now) or self._suspensions.is_lasting:
            self._standstill.end_pause()
        elif not (has_ended or self._is_stopping):
            quiet_ns = self._suspensions.running_ns(progress_ns, now)
            self._standstill.note_pause(progress_ns, now, quiet_ns, self._work.is_busy)

    def _update_progress(self, now: int, calls: list[Call] | None, has_ended: bool) -> int:
        """Take the signs of life that are not in the journal's entries, and return the time of the latest of all."""
        progress = self._accounts.progress
        step_began_ns = self._slots[STEP_BEGAN]
        limit_ns = self._limit_ns
        progress.note(step_began_ns)
        for call in calls or ():
            progress.note(min(int(call.at * 1e9) - self._job.unix_offset_ns, now))
        if self._is_pausing(progress.latest_ns, now) and not has_ended:
            progress.check_written_bytes(now)
            self._work.check(now, self._latest_sample, self.is_hanging)

        progress_ns = progress.latest_ns
        self.is_quiet = now - progress_ns > _QUIET_SHARE * limit_ns
        self.is_at_work = progress_ns - step_began_ns > _QUIET_SHARE * limit_ns and now - progress_ns <= limit_ns
        if self.is_quiet and self._quiet_since_ns != progress_ns:
            self._quiet_since_ns = progress_ns
            self._blocked_when_quiet = self._process.blocked_since(self._job.native_thread)
        return progress_ns

    def _look_for_hang(self, step: int, progress_ns: int, now: int) -> bool:
        """Begin a suspicion if the job has been quiet for too long. Return True for a suspension, noted at once."""
        limit_ns = self._limit_ns
        if now - progress_ns <= limit_ns:
            return False
        self._accounts.count()
        # Where no step has been found, none is overdue. Only a fetch or a pass that has begun must also end.
        if self._record.step_on == "none" and not (self._parser.has_trained or self._parser.phases.is_in_a_phase):
            return False
        last_sample = self._accounts.sample_log.latest
        if self._suspensions.is_suspended:
            # That is no hang, but other ranks may be waiting for this one.
            hang = self._make_hang(step, progress_ns, now, last_sample)
            hang.state = "suspended"
            self._keep(hang)
            self._open_since_ns = progress_ns
            return True
        if self.a_peer_is_at_work and self._may_wait_for_peers(last_sample):
            # Waiting for a peer that works is no hang. Count it as progress, but only as of half the limit ago: the
            # rank then still counts as quiet, and only a quiet rank keeps reading its peers' statuses.
            self._accounts.progress.note(now - int(_QUIET_SHARE * limit_ns))
        elif self._suspensions.running_ns(progress_ns, now) > limit_ns and not self._work.may_be_at_work:
            self._suspicion = _Suspicion(step, progress_ns, now, last_sample)
            self._send(Question("stacks"))
            if self._job.world_size > 1:
                self._send(Question("standing"))
        return False

    def _may_wait_for_peers(self, sample: StackSample | None) -> bool:
        if sample is None or not sample.stack:
            return False
        return self._parser.on_device or self._accounts.sample_log.name(sample).activity == "peers"

    def _settle_suspicion(self, suspicion: _Suspicion, step: int, progress_ns: int, now: int, has_ended: bool) -> bool:
        """Drop a suspicion, leave it waiting, or note it as a hang. Return True for a hang."""
        is_same_step = step == suspicion.step
        if is_same_step and now - progress_ns <= self._limit_ns:
            self._suspicion = None
            return False
        is_still_stuck = is_same_step and not has_ended
        if is_still_stuck and not self._has_heard_enough(suspicion, now):
            return False
        if is_same_step:
            suspicion.began_ns = progress_ns
        self._open_since_ns = suspicion.began_ns
        self._suspicion = None
        self._note_hang(suspicion, now, is_still_stuck)
        return True

    def _has_heard_enough(self, suspicion: _Suspicion, now: int) -> bool:
        waited_ns = self._suspensions.running_ns(suspicion.asked_ns, now)
        if suspicion.stacks is None:
            return waited_ns > _STACKS_TIMEOUT_NS
        return self._job.world_size == 1 or suspicion.calls is not None or waited_ns > _COLLECTIVES_TIMEOUT_NS

    def _close_if_over(self, hang: Hang, step: int, progress_ns: int, now: int, has_ended: bool) -> None:
        has_resumed = hang.state == "suspended" and not self._suspensions.is_suspended and not has_ended
        has_progressed = self._open_since_ns < progress_ns and now - progress_ns <= self._limit_ns
        if hang.step == step and not has_resumed and not has_progressed:
            return
        if has_resumed:
            end_ns = now
        else:
            step_ends = (kept.end_ns for kept in reversed(self._accounts.log.kept) if kept.step == hang.step)
            end_ns = next(step_ends, progress_ns)
        hang.ended_at = self._job.unix_seconds(end_ns)
        self._open_hang = None
        self._accounts.has_news = True

    def _note_hang(self, suspicion: _Suspicion, now: int, is_still_stuck: bool) -> None:
        hang, stacks_text = self._locate_hang(suspicion, now, is_still_stuck)
        hang.calls = suspicion.calls or []
        has_peers_on_gpus = self._parser.on_device and self._job.world_size > 1
        if has_peers_on_gpus and hang.state in ("own", "peers", "native") and not hang.is_at_rendezvous:
            _set_state_on_gpu(hang, suspicion.stacks.sample.stack if suspicion.stacks else [])
        if hang.state == "peers" and not self._parser.has_trained:
            pending_operations = {call.operation for call in hang.calls if call.is_pending}
            if pending_operations and pending_operations <= _LISTENING_OPERATIONS:
                hang.state = "listening"
        self._keep(hang)
        if hang.state not in QUIET_STATES:
            self._accounts.progress.note_hang(suspicion.began_ns)
            self._accounts.add_incident("a hang", suspicion.step, hang.calls)
            self._report(hang, stacks_text)

    def _locate_hang(self, suspicion: _Suspicion, now: int, is_still_stuck: bool) -> tuple[Hang, str]:
        """Return the hang and the text of all stacks: from the job's answer, from py-spy, or from the last sample."""
        step = suspicion.step
        began_ns = suspicion.began_ns
        if suspicion.stacks:
            return self._make_hang(step, began_ns, now, suspicion.stacks.sample), suspicion.stacks.text

        stacks = self._process.stacks() if is_still_stuck else {}
        thread = self._slots[THREAD]
        if stacks.get(thread):
            hang = self._make_hang(step, began_ns, now, StackSample(step, now, 0, 0, pack(stacks[thread]), False))
            hang.state = "native"
            return hang, _format_stacks(stacks)

        sample = suspicion.last_sample
        hang = self._make_hang(step, began_ns, now, sample)
        sampled_ns = sample.at if sample else began_ns
        hang.stack_age_seconds = round((now - sampled_ns) / 1e9, 1)
        # A step that ends before the job could answer says nothing of the GIL.
        if is_still_stuck:
            hang.state = "native"
        return hang, _format_stacks({thread: sample.stack if sample else []})

    def _make_hang(self, step: int, began_ns: int, now: int, sample: StackSample | None) -> Hang:
        """Return a hang with the place and the state that the sample shows."""
        hang = Hang(step, "", "", began_at=self._job.unix_seconds(began_ns), noticed_at=self._job.unix_seconds(now))
        if sample is None:
            hang.where = "a place that was not sampled"
        elif not sample.stack:
            hang.where = "a thread that has ended"
            # A server's thread ends with its request.
            if not self._parser.has_trained or self._job.launch.is_ray_worker:
                hang.state = "idle"
        else:
            named = self._accounts.sample_log.name(sample)
            hang.where = named.spot.where
            hang.location = named.spot.location
            hang.stack = named.frames
            hang.is_at_rendezvous = named.at_startup.detail == "process_group"
            if named.activity == "peers" or hang.is_at_rendezvous:
                hang.state = "peers"
            elif self._awaits_a_request(sample, self._blocked_when_quiet):
                hang.state = "idle"
        return hang

    def _awaits_a_request(self, sample: StackSample, blocked_when_quiet: int | None) -> bool:
        """Return whether a server is idle.

        A queue, a socket or an event loop says so itself. Any other wait counts only between two requests.
        """
        parser = self._parser
        stack = sample.stack
        if awaits_a_task(stack) or (self._job.launch.is_ray_worker and is_idle_thread_of_ray(stack)):
            return True
        is_in_torch = any(path_in_torch(frame.file) for frame in stack[-_INNER_FRAMES:])
        if parser.has_trained or parser.is_in_forward or is_in_torch:
            return False
        if wait_in_frames(stack) == "process" and any(frame.function in _JOINING_FUNCTIONS for frame in stack):
            return False
        if self._accounts.sample_log.name(sample).activity == "idle":
            return True
        if not parser.has_run_without_gradients or parser.has_begun_work:
            return False
        # Only the kernel's id of the thread that called start() is known.
        if self._slots[THREAD] != self._job.thread:
            return True
        # One long sleep, or a wait for a lock, can be ended by no request. A loop that polls can.
        blocked = self._process.blocked_since(self._job.native_thread)
        return blocked is None or blocked != blocked_when_quiet or stack[-1].file.endswith("/threading.py")

    def _keep(self, hang: Hang) -> None:
        """Add a hang to the record. Among several ranks an idle one stays there too, since others may wait for it."""
        hangs = [
            earlier for earlier in self._record.hangs if earlier.state not in QUIET_STATES or self._job.world_size > 1
        ]
        hangs.append(hang)
        self._record.hangs = hangs[-_MAX_HANGS:]
        self._open_hang = hang

    def _report(self, hang: Hang, stacks_text: str) -> None:
        """Write the stacks to a file, warn in the job's log, and send the event."""
        hang.file = f"hang-step{hang.step}.txt"
        seconds = hang.noticed_at - hang.began_at
        place = f"at {hang.where}"
        if hang.stack_age_seconds is not None:
            place = f"and was last seen {hang.stack_age_seconds:.0f} s ago, {place}"
            heading = f"The last sample, {hang.stack_age_seconds:g} s old. Install py-spy to see all threads."
            stacks_text = f"{heading}\n{stacks_text}"
        if hang.is_at_rendezvous:
            message = f"This rank has waited at the rendezvous for {seconds:.0f} s, {place}."
            hint = "To see for which ranks, run profiler status."
        elif hang.state == "peers":
            message = f"Step {hang.step} has waited for other ranks for {seconds:.0f} s, {place}."
            hint = "To see for which, run profiler status."
        else:
            message = f"Step {hang.step} has made no progress for {seconds:.0f} s, {place}."
            hint = "The job is left running."

        self._files.write_stacks(hang.file, stacks_text)
        text = f"{message} {hint} All stacks: {self._files.folder / hang.file}"
        line = with_rank_prefix(self._job.rank, self._job.world_size, text)
        if hang.state == "native":
            # The job's own logger cannot run.
            log.warning("%s", line)
        else:
            self._send(LogLine(logging.WARNING, line))
        self._send(News("hang", hang.step, message, hang.where))


def _take_answers(suspicion: _Suspicion, notes: list[Note], calls: list[Call] | None) -> None:
    for note in notes:
        if suspicion.stacks is None and isinstance(note, AllStacks) and note.sample.step == suspicion.step:
            suspicion.stacks = note
    if calls is not None:
        suspicion.calls = calls


def _set_state_on_gpu(hang: Hang, stack: Stack) -> None:
    """Set the state from the calls. A host waits for its GPU in many forms, so its stack does not show a wait."""
    if not hang.calls:
        # Without a flight recorder, only a rank that is loading data is sure not to wait.
        is_loading = any(path_in_torch(frame.file).startswith("utils/data/") for frame in stack)
        hang.state = "own" if is_loading else "peers"
    elif any(call.is_pending for call in hang.calls):
        hang.state = "peers"
    elif hang.state != "native":
        hang.state = "own"


def _format_stacks(stacks: dict[int, Stack]) -> str:
    texts = []
    for thread, stack in stacks.items():
        lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in stack]
        texts.append(f"Thread {thread}:\n" + "".join(lines))
    return "\n".join(texts)
