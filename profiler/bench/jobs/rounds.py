"""A round launches each command once, warms it up, and has them all take short turns in random order."""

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

# A turn is short against the machine's drift, and long against the cost of switching jobs.
_TURN_SECONDS, _MAX_TURN_STEPS = 0.1, 2000
# Each launch is timed for about half of what it took to start, within these limits.
_MIN_SECONDS, _MAX_SECONDS, _MIN_TURNS = 1.0, 20.0, 6
# A thread's read ends while its job is stopped, which can spare the job one step in each turn. So turns are long then.
_STEPS_BESIDE_THREADS, _MIN_LONG_TURNS = 25, 2
_WARM_UP_TURNS, _SETTLED = 12, 1.15
_MIN_STEPS_OF_A_SCRIPT = 4
_MIN_SPARE_SHARE = 0.1
_CAPTURES = 4


@dataclass
class Timing:
    """Of one launch."""

    turns: list[list[float]] = field(default_factory=list)
    """The seconds of each step of each turn. All launches of a round make the same steps in the same turn."""
    first_step: int = 0
    head_start: float = 0.0
    """The share of its time that it may have been spared by threads that went on while it was stopped."""
    start_up_seconds: float = 0.0
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    losses: list[float | None] = field(default_factory=list)

    @property
    def steps(self) -> list[float]:
        return [seconds for turn in self.turns for seconds in turn]


class _NoRoomError(Exception):
    """The jobs cannot be alive together."""


class Rounds:
    def __init__(
        self, commands: Sequence[Command], seed: int, files: UserFiles | None, tell: Callable[[str], None]
    ) -> None:
        """Without `files`, what the jobs write stays written."""
        self._files = files
        self.why_apart: str | None = None
        """Why the jobs are launched one after the other, if they are."""
        self._commands, self._random, self._tell = commands, random.Random(seed), tell
        self._alive: list[Launch] = []
        self._script_steps: float = math.inf
        """How many steps the shortest script is known to make at least, once one has ended."""
        self._spare_at_first = host.spare_bytes(1)

    def run(self) -> list[Timing]:
        """In the order of the commands."""
        while True:
            order = self._random.sample(list(self._commands), len(self._commands))
            try:
                groups = [[command] for command in order] if self.why_apart else [order]
                timings = {name: one for group in groups for name, one in self._time(group).items()}
            except _NoRoomError as error:
                self.why_apart = str(error)
                self._tell(f"{error} So the jobs are launched alternately, and the interval will be wider.")
                continue
            if all(timing.turns for timing in timings.values()):
                return _without_unsettled_turns([timings[command.name] for command in self._commands])

    def capture(self, folders: dict[Command, str], step_seconds: float) -> None:
        """In new launches, each command makes a few short captures. They take turns at that too."""
        steps = 2 * int(max(min(max(1 / step_seconds, 4), 12, self._script_steps / 12), 1))
        for commands in [[command] for command in folders] if self.why_apart else [list(folders)]:
            with contextlib.ExitStack() as stack, contextlib.suppress(ScriptEndedError, _NoRoomError):
                self._start(commands, stack, will_capture=True)
                for launch in self._alive * _CAPTURES:
                    launch.take_turn(steps, capture_to=folders[launch.command])
                    launch.stand_still()

    def _start(self, commands: list[Command], stack: contextlib.ExitStack, will_capture: bool = False) -> float:
        """One after the other, so that each one's start-up is its own. Returns the mean seconds of a step."""
        if self._files:
            stack.callback(self._files.put_back)
        stack.callback(self._alive.clear)
        variables = self._files.environment if self._files else {}
        paces = []
        for command in commands:
            self._require_room()
            self._alive.append(Launch(command, variables, self._while_waiting, will_capture))
            stack.callback(self._alive[-1].close)
            self._alive[-1].wait_for_first_step()
            paces.append(self._warm_up(self._alive[-1]))
        # The same steps have the same data, logging and checkpoints, so all go on from the same one.
        furthest = max(launch.steps for launch in self._alive)
        for launch in self._alive:
            if launch.steps < furthest:
                launch.take_turn(furthest - launch.steps)
                launch.stand_still()
        return fmean(paces)

    def _time(self, commands: list[Command]) -> dict[str, Timing]:
        timings = {command.name: Timing() for command in commands}
        with contextlib.ExitStack() as stack:
            try:
                self._take_turns(timings, self._start(commands, stack))
            except ScriptEndedError as ended:
                self._note_short_script(ended.launch, has_turns=all(timing.turns for timing in timings.values()))
            except CommandFailedError as error:
                if len(self._alive) == 1:
                    raise
                # It may have lacked the device's memory, or a port. If the fault is its own, it fails again alone.
                raise _NoRoomError(f"A job failed beside another ({''.join(error.output[-1:])[:200]}).") from None
            for launch in self._alive:
                launch.note_memory()
                timing = timings[launch.command.name]
                timing.start_up_seconds, timing.losses = launch.start_up_seconds, launch.losses
                timing.peak_host_bytes, timing.peak_device_bytes = launch.peak_host_bytes, launch.peak_device_bytes
        return timings

    def _warm_up(self, launch: Launch) -> float:
        """Until a turn is no faster than the one before. Returns the seconds of a step."""
        means, pace, limit = list[float](), math.inf, self._script_steps / 3
        for _ in range(_WARM_UP_TURNS):
            steps = int(min(_steps_in_a_turn(pace), limit - launch.steps))
            if steps < 1:
                break
            times = launch.take_turn(steps)
            means, pace = [*means, fmean(times)], median(times)
            if launch.steps > LOSS_STEPS and len(means) > 1 and means[-2] / _SETTLED < means[-1] < pace * 2:
                break
        launch.stand_still()
        launch.note_memory()
        return pace

    def _take_turns(self, timings: dict[str, Timing], pace: float) -> None:
        usual, least_turns = _steps_in_a_turn(pace), _MIN_TURNS
        if any(launch.has_busy_threads for launch in self._alive):
            usual, least_turns = max(usual, _STEPS_BESIDE_THREADS), _MIN_LONG_TURNS
        usual = int(max(min(usual, self._script_steps / (least_turns + 2)), 1))
        for launch in self._alive:
            timings[launch.command.name].first_step = launch.steps
            timings[launch.command.name].head_start = launch.has_busy_threads / usual
        seconds = min(max(fmean(one.start_up_seconds for one in self._alive) / 2, _MIN_SECONDS), _MAX_SECONDS)
        spent, count = 0.0, 0
        while count < least_turns or spent < seconds * len(self._alive):
            turns = {}
            for launch in self._random.sample(self._alive, len(self._alive)):
                turns[launch.command.name] = launch.take_turn(usual)
                launch.stand_still()
            for name, turn in turns.items():
                timings[name].turns.append(turn)
            spent, count = spent + sum(map(sum, turns.values())), count + 1

    def _note_short_script(self, shortest: Launch, has_turns: bool) -> None:
        """Its next launches get a shorter warm-up and shorter turns, so that some of its steps are timed."""
        if has_turns:
            self._script_steps = min(self._script_steps, shortest.steps)
            return
        if self._script_steps <= _MIN_STEPS_OF_A_SCRIPT:
            raise ProfilerError(
                f"`{shortest.command.name}` ends before a step can be timed. Let each script make 30 steps or more."
            )
        self._script_steps = max(min(shortest.steps, self._script_steps / 2), _MIN_STEPS_OF_A_SCRIPT)

    def _require_room(self) -> None:
        if self._alive and host.spare_bytes(1) < 1.25 * max(launch.peak_host_bytes for launch in self._alive):
            raise _NoRoomError("The jobs do not fit in memory together.")

    def _while_waiting(self, running: Launch) -> None:
        others = [launch for launch in self._alive if launch is not running]
        is_starting = others and not running.peak_host_bytes
        if is_starting and host.spare_bytes(1) < _MIN_SPARE_SHARE * self._spare_at_first:
            raise _NoRoomError("The jobs do not fit in memory together.")
        for launch in others:
            if launch.must_run_soon:
                launch.take_turn(1)
                launch.stand_still()


def _steps_in_a_turn(step_seconds: float) -> int:
    return min(max(round(_TURN_SECONDS / step_seconds), 2), _MAX_TURN_STEPS)


def _without_unsettled_turns(timings: list[Timing]) -> list[Timing]:
    """A job can hold a slow pace for a while, as before it compiles, and only later turns show that it was slow."""
    settled = 0
    for timing in timings:
        paces = list(map(median, timing.turns))
        later = median(paces[len(paces) // 2 :])
        settled = max(settled, next(at for at, pace in enumerate(paces) if pace <= later * _SETTLED**2))
    for timing in timings:
        dropped = min(settled, len(timing.turns) - 1)
        timing.first_step += sum(map(len, timing.turns[:dropped]))
        del timing.turns[:dropped]
    return timings
