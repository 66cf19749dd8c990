"""Ranks on CPUs that exist only as journals and clocks, beside real watchers. Their collectives block, as gloo's do.

A rank's step is a list of actions. Each is a generator, which yields for as long as a peer has not arrived.
"""

import time
from collections import Counter, defaultdict

from fake_job import MAIN, THREAD, TRAIN, FakeJob
from msgspec.structs import replace

from profiler import analyse
from profiler.common.ranks import format_ranks
from profiler.common.stacks import Location
from profiler.records.journal import STEP
from profiler.records.journal_notes import Collectives, LogLine, Question
from profiler.records.monitor_record import Call, message_call

CALL_SECONDS = 0.00002
TRANSFER_SECONDS = 0.0005
IN_TORCH = Location("/env/site-packages/torch/distributed/distributed_c10d.py", 3000, "all_reduce")
IN_A_QUEUE = Location("/env/lib/python3.11/queue.py", 171, "get")


class FakeRank(FakeJob):
    def __init__(self, rank, world_size, began_ns, arrivals, monitor):
        self.rank = rank
        self._everyone = tuple(range(world_size))
        self._arrivals = arrivals
        """For each call, when its members came. All ranks share it."""
        self._turns = Counter()
        self._recorded = []
        self._messages = []
        self._waits = []
        folder = f"out/monitor/run/rank{rank:05d}"
        super().__init__(
            {"rank": rank, "world_size": world_size, "began_ns": began_ns, "monitor_folder": folder}, **monitor
        )

    def work(self, function, seconds, holds_the_gil=False):
        frame = Location("/project/data.py", 11, function)
        self.runs_python = not holds_the_gil
        self.stacks_from_outside = {THREAD: [MAIN, frame]}
        self.spend(seconds, frame)
        self.runs_python = True
        yield from ()

    def wait_for_a_request(self, seconds):
        self._spend_in(IN_A_QUEUE, seconds)
        yield from ()

    def collective(self, members=None, group="default", operation="all_reduce", meanwhile=()):
        """With `meanwhile`, it is begun first, and only waited for after those actions."""
        members = members or self._everyone
        if self.rank in members:
            self._turns[group] += 1
            at = self.journal.description().unix_seconds(self.now)
            call = Call(at, group, group, format_ranks(members), self._turns[group], operation, "", is_pending=True)
            self._recorded.append(call)
            yield from self._meet(call, len(members), meanwhile)

    def message(self, sender, receiver):
        if self.rank in (sender, receiver):
            operation, peer = ("send", receiver) if self.rank == sender else ("recv", sender)
            call = message_call(self.now / 1e9, "0", "0", operation, self.rank, peer, is_pending=True)
            self._turns[call.group] += 1
            self._messages.append(call)
            yield from self._meet(call, 2)

    def stop(self):
        self._receive(Question("standing"))
        super().stop()

    def log(self):
        return "\n".join(message.text for message in self.messages if isinstance(message, LogLine))

    def _meet(self, call, member_count, meanwhile=()):
        arrivals = self._arrivals[call.group, self._turns[call.group]]
        arrivals.append(self.now)
        self._spend_in(IN_TORCH, CALL_SECONDS)
        for action in meanwhile:
            yield from action
        while len(arrivals) < member_count:
            yield
        began = self.now
        self._spend_in(IN_TORCH, max(max(arrivals) - began, 0) / 1e9 + TRANSFER_SECONDS)
        # Python sees no wait for a collective that was begun earlier, as with torch's functional ones.
        if not meanwhile:
            self._waits.append((began, self.now))
        call.is_pending = False

    def _spend_in(self, frame, seconds):
        self.stack_below = [frame]
        self.spend(seconds, TRAIN)
        self.stack_below = []

    def _receive(self, message):
        if message in (Question("collectives"), Question("standing")) and self.runs_python:
            answer = Collectives(
                step=self.journal.words[STEP],
                at=self.now,
                reading_ns=0,
                native_thread=0,
                recorded=[list(map(replace, self._recorded))],
                has_lost_calls=[False],
                messages=list(map(replace, self._messages)),
                has_lost_messages=False,
                waits=list(self._waits),
                is_standing=message.about == "standing",
            )
            self.journal.add_note(answer)
        return super()._receive(message)


def monitored(actions_of, steps=60, world_size=3, **monitor):
    """`actions_of(rank, step)` follow 10 ms of other work. Returns the run as analysis has it, and the ranks' logs."""
    monitor = {"hang_seconds": 2, "max_captures": 0, "ignore_steps": 2, **monitor}
    arrivals = defaultdict(list)
    began_ns = time.monotonic_ns()
    ranks = [FakeRank(rank, world_size, began_ns, arrivals, monitor) for rank in range(world_size)]

    def program(rank):
        for step in range(steps):
            rank.spend(0.01)
            for action in actions_of(rank, step):
                yield from action
            rank.step()

    running = list(map(program, ranks))
    while running:
        running = [program for program in running if next(program, "ended") != "ended"]
    for rank in ranks:
        rank.stop()
    return analyse("out").runs[0], "\n".join(rank.log() for rank in ranks)
