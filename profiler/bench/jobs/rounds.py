"""The rounds of a comparison. A round launches each command once, warms it up, and has them all take short turns.

The turns come in random order, so that the machine's drift affects all commands alike. Where the jobs cannot be alive
together, they are launched alternately instead. Where a script ends early, its later launches get shorter turns.
"""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from profiler.bench.jobs.launch import Command, CommandFailedError, Launch, ScriptEndedError
from profiler.bench.jobs.user_files import UserFiles
from profiler.common import host
from profiler.common.errors import ProfilerError
from profiler.records.comparison import LOSS_STEPS
from profiler.records.step_on import StepEnd

# A turn is short against the machine's drift, and long against the cost of switching jobs.
_TURN_SECONDS = 0.1
_MIN_TURN_STEPS = 2
_MAX_TURN_STEPS = 2000

# Each launch is timed for about this share of what it took to start, within the limits below.
_TIMED_SHARE_OF_START_UP = 0.5
_MIN_TIMED_SECONDS = 1.0
_MAX_TIMED_SECONDS = 20.0
_MIN_TURNS = 6

# A thread's read ends while its job is stopped, which can spare the job one step in each turn. So a job with busy
# threads gets long turns, and may get fewer.
_MIN_TURN_STEPS_WITH_THREADS = 25
_MIN_TURNS_WITH_THREADS = 2

_MAX_WARM_UP_TURNS = 12
# A job is still warming up if the turn before took this many times as long as the latest,
_SETTLED_RATIO = 1.15
# or if the latest turn's mean step is this many times its median, which shows a stall.
_STALL_RATIO = 2
# The first timed turns are dropped until one takes no more than this many times as long as the later ones.
_UNSETTLED_RATIO = _SETTLED_RATIO**2

# The steps of a short script are shared out. Its warm-up takes at most one of this many parts of them.
_WARM_UP_PARTS_OF_SCRIPT = 3
# Its turns are so short that this many more would fit than the least number that is timed.
_SPARE_TURNS_OF_SCRIPT = 2
# If it ends before any turn is timed, the next launch plans for this share of the steps, down to the least number.
_SHORTENING_SHARE = 0.5
_MIN_STEPS_OF_SCRIPT = 4

# Another job is only launched while this many times the peak of the largest one is free.
_MEMORY_HEADROOM = 1.25
# A start-up beside other jobs is given up once less than this share of the memory that was free at first is left.
_MIN_SPARE_MEMORY_SHARE = 0.1
_NO_MEMORY = "The jobs do not fit in memory together."
# Of a failed job's last line of output, this many characters are quoted.
_MAX_QUOTED_LENGTH = 200

# To explain a change, each command makes this many captures. Each takes about this long, within the limits on its
# steps, and at most one of this many parts of a short script.
_CAPTURES = 4
_CAPTURE_SECONDS = 1
_MIN_CAPTURED_STEPS = 4
_MAX_CAPTURED_STEPS = 12
_CAPTURE_PARTS_OF_SCRIPT = 12
# A job captures only the second half of its turn.
_TURN_STEPS_PER_CAPTURED_STEP = 2


@dataclass
class Timing:
    """What was measured of one launch."""

    turns: list[list[float]] = field(default_factory=list)
    """The seconds of each step of each turn. All launches of a round make the same steps in the same turn."""
    first_step: int = 0
    """The number of the first step in `turns`."""
    head_start: float = 0.0
    """The share of its time that it may have been spared by threads that went on while it was stopped."""
    start_up_seconds: float = 0.0
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    losses: list[float | None] = field(default_factory=list)
    step_on: StepEnd | None = None

    @property
    def steps(self) -> list[float]:
        """The seconds of each timed step."""
        return [seconds for turn in self.turns for seconds in turn]


class _CannotRunTogetherError(Exception):
    """The jobs cannot be alive together. The message says why."""


class Rounds:
    """Runs one round after another, and remembers what each has shown about how the jobs must be launched."""

    def __init__(
        self, commands: Sequence[Command], seed: int, files: UserFiles | None, tell: Callable[[str], None]
    ) -> None:
        """Launch nothing yet. Without `files`, what the jobs write stays written."""
        self.reason_to_alternate: str | None = None
        """Why the jobs are launched one after the other, if they are."""
        self._commands = commands
        self._files = files
        self._tell = tell
        self._random = random.Random(seed)
        self._launches: list[Launch] = []
        """The launches that are alive now."""
        self._script_steps: float = math.inf
        """How many steps the shortest script is known to make at least, once one has ended."""
        self._spare_bytes_at_first = _spare_bytes()

    def run(self) -> list[Timing]:
        """Run one round, and return its timings in the order of the commands.

        The round begins again if the jobs turn out not to run together, or if a script ends before it is timed.
        """
        while True:
            order = self._random.sample(list(self._commands), len(self._commands))
            timings: dict[str, Timing] = {}
            try:
                for group in self._groups(order):
                    timings.update(self._time_group(group))
            except _CannotRunTogetherError as error:
                self.reason_to_alternate = str(error)
                self._tell(f"{error} So the jobs are launched alternately, and the interval will be wider.")
                continue
            if all(timing.turns for timing in timings.values()):
                ordered_timings = [timings[command.name] for command in self._commands]
                _drop_unsettled_turns(ordered_timings)
                return ordered_timings

    def capture(self, folders: dict[Command, str], step_seconds: float) -> None:
        """Launch each command anew, and have it make a few short captures in its folder. They take turns at that."""
        captured_steps = max(_CAPTURE_SECONDS / step_seconds, _MIN_CAPTURED_STEPS)
        captured_steps = min(captured_steps, _MAX_CAPTURED_STEPS, self._script_steps / _CAPTURE_PARTS_OF_SCRIPT)
        turn_steps = _TURN_STEPS_PER_CAPTURED_STEP * int(max(captured_steps, 1))
        for group in self._groups(list(folders)):
            with contextlib.ExitStack() as cleanup, contextlib.suppress(ScriptEndedError, _CannotRunTogetherError):
                self._start(group, cleanup, will_capture=True)
                for _ in range(_CAPTURES):
                    for launch in self._launches:
                        launch.take_turn(turn_steps, capture_to=folders[launch.command])
                        launch.pause()

    def _groups(self, commands: list[Command]) -> list[list[Command]]:
        """Return the groups of commands that are alive together."""
        if self.reason_to_alternate:
            return [[command] for command in commands]
        return [commands]

    def _time_group(self, commands: list[Command]) -> dict[str, Timing]:
        """Launch the commands together, time them, and end them. Return their timings by name."""
        timings = {command.name: Timing() for command in commands}
        with contextlib.ExitStack() as cleanup:
            try:
                step_seconds = self._start(commands, cleanup)
                self._take_turns(timings, step_seconds)
            except ScriptEndedError as error:
                has_turns = all(timing.turns for timing in timings.values())
                self._note_short_script(error.launch, has_turns)
            except CommandFailedError as error:
                if len(self._launches) == 1:
                    raise
                # It may have lacked the GPU's memory, or a port. If the fault is its own, it fails again alone.
                last_line = error.output[-1] if error.output else ""
                reason = f"A job failed beside another ({last_line[:_MAX_QUOTED_LENGTH]})."
                raise _CannotRunTogetherError(reason) from None
            for launch in self._launches:
                launch.note_memory()
                timing = timings[launch.command.name]
                timing.start_up_seconds = launch.start_up_seconds
                timing.losses = launch.losses
                timing.peak_host_bytes = launch.peak_host_bytes
                timing.peak_device_bytes = launch.peak_device_bytes
        return timings

    def _start(self, commands: list[Command], cleanup: contextlib.ExitStack, will_capture: bool = False) -> float:
        """Launch and warm up each command, and return the mean seconds of their steps.

        They start one after the other, so that each one's start-up time is its own. `cleanup` ends them, and then puts
        the user's files back.
        """
        environment = {}
        if self._files:
            cleanup.callback(self._files.put_back)
            environment = self._files.environment
        cleanup.callback(self._launches.clear)
        step_times = []
        for command in commands:
            self._require_memory_for_another()
            launch = Launch(command, environment, self._while_waiting, will_capture)
            self._launches.append(launch)
            cleanup.callback(launch.close)
            launch.wait_for_first_step()
            step_times.append(self._warm_up(launch))
        # The same steps have the same data, logging and checkpoints, so all go on from the same one.
        furthest_step = max(launch.steps for launch in self._launches)
        for launch in self._launches:
            if launch.steps < furthest_step:
                launch.take_turn(furthest_step - launch.steps)
                launch.pause()
        return fmean(step_times)

    def _warm_up(self, launch: Launch) -> float:
        """Give the launch turns until one is no faster than the one before, and return the seconds of a step."""
        step_limit = self._script_steps / _WARM_UP_PARTS_OF_SCRIPT
        step_seconds = math.inf
        previous_mean = math.inf
        for _ in range(_MAX_WARM_UP_TURNS):
            turn_steps = int(min(_steps_in_a_turn(step_seconds), step_limit - launch.steps))
            if turn_steps < 1:
                break
            times = launch.take_turn(turn_steps)
            mean = fmean(times)
            step_seconds = median(times)
            has_settled = previous_mean / _SETTLED_RATIO < mean < step_seconds * _STALL_RATIO
            if has_settled and launch.steps > LOSS_STEPS:
                break
            previous_mean = mean
        launch.pause()
        launch.note_memory()
        return step_seconds

    def _take_turns(self, timings: dict[str, Timing], step_seconds: float) -> None:
        """Have the launches take their timed turns. If a script ends meanwhile, `timings` keeps the turns so far."""
        turn_steps, min_turns = self._plan_turns(step_seconds)
        for launch in self._launches:
            timing = timings[launch.command.name]
            timing.first_step = launch.steps
            timing.step_on = launch.step_on
            if launch.has_busy_threads:
                timing.head_start = 1 / turn_steps
        start_up_seconds = fmean(launch.start_up_seconds for launch in self._launches)
        seconds_each = min(max(start_up_seconds * _TIMED_SHARE_OF_START_UP, _MIN_TIMED_SECONDS), _MAX_TIMED_SECONDS)

        spent_seconds = 0.0
        turn_count = 0
        while turn_count < min_turns or spent_seconds < seconds_each * len(self._launches):
            turns = {}
            for launch in self._random.sample(self._launches, len(self._launches)):
                turns[launch.command.name] = launch.take_turn(turn_steps)
                launch.pause()
            # A turn is only kept once every launch has made it.
            for name, turn in turns.items():
                timings[name].turns.append(turn)
            spent_seconds += sum(sum(turn) for turn in turns.values())
            turn_count += 1

    def _plan_turns(self, step_seconds: float) -> tuple[int, int]:
        """Return the steps in each timed turn, and the least number of turns."""
        turn_steps = _steps_in_a_turn(step_seconds)
        min_turns = _MIN_TURNS
        if any(launch.has_busy_threads for launch in self._launches):
            turn_steps = max(turn_steps, _MIN_TURN_STEPS_WITH_THREADS)
            min_turns = _MIN_TURNS_WITH_THREADS
        longest_that_fits = self._script_steps / (min_turns + _SPARE_TURNS_OF_SCRIPT)
        turn_steps = int(max(min(turn_steps, longest_that_fits), 1))
        return turn_steps, min_turns

    def _note_short_script(self, ended: Launch, has_turns: bool) -> None:
        """Give later launches a shorter warm-up and shorter turns, so that some of this script's steps are timed."""
        if has_turns:
            self._script_steps = min(self._script_steps, ended.steps)
            return
        if self._script_steps <= _MIN_STEPS_OF_SCRIPT:
            raise ProfilerError(
                f"`{ended.command.name}` ends before a step can be timed. Let each script make 30 steps or more."
            )
        fewer_steps = min(ended.steps, self._script_steps * _SHORTENING_SHARE)
        self._script_steps = max(fewer_steps, _MIN_STEPS_OF_SCRIPT)

    def _require_memory_for_another(self) -> None:
        if not self._launches:
            return
        largest_bytes = max(launch.peak_host_bytes for launch in self._launches)
        if _spare_bytes() < _MEMORY_HEADROOM * largest_bytes:
            raise _CannotRunTogetherError(_NO_MEMORY)

    def _while_waiting(self, running: Launch) -> None:
        """Watch the memory while a launch starts, and keep the collectives of the paused ones from timing out."""
        paused_launches = [launch for launch in self._launches if launch is not running]
        is_starting = not running.peak_host_bytes  # Its memory is first noted after its warm-up.
        if paused_launches and is_starting and _spare_bytes() < _MIN_SPARE_MEMORY_SHARE * self._spare_bytes_at_first:
            raise _CannotRunTogetherError(_NO_MEMORY)
        for launch in paused_launches:
            if launch.must_run_soon:
                launch.take_turn(1)
                launch.pause()


def _spare_bytes() -> int:
    return host.spare_bytes(1)


def _steps_in_a_turn(step_seconds: float) -> int:
    steps = round(_TURN_SECONDS / step_seconds)
    return min(max(steps, _MIN_TURN_STEPS), _MAX_TURN_STEPS)


def _drop_unsettled_turns(timings: list[Timing]) -> None:
    """Drop from every timing the first turns, in which any of the jobs was still slow. The last turn always stays.

    A job can hold a slow pace for a while, as before it compiles, and only later turns show that it was slow.
    """
    unsettled_count = max(_count_unsettled_turns(timing) for timing in timings)
    for timing in timings:
        dropped_count = min(unsettled_count, len(timing.turns) - 1)
        timing.first_step += sum(len(turn) for turn in timing.turns[:dropped_count])
        del timing.turns[:dropped_count]


def _count_unsettled_turns(timing: Timing) -> int:
    step_times = [median(turn) for turn in timing.turns]
    later_half = step_times[len(step_times) // 2 :]
    settled_limit = median(later_half) * _UNSETTLED_RATIO
    return next(index for index, seconds in enumerate(step_times) if seconds <= settled_limit)
