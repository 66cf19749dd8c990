"""Ranks on CPUs that exist only as journals and clocks, beside real watchers. Their collectives block, as gloo's do.

A rank's step is a list of actions. Each is a generator, which yields for as long as a peer has not arrived.
"""

import time
from collections import Counter, defaultdict
from itertools import zip_longest

from fake_job import MAIN, THREAD, TRAIN, FakeJob
from msgspec.structs import replace

from profiler import analyse
from profiler.common.ranks import format_ranks
from profiler.common.stacks import Location
from profiler.records.collective_calls import message_call
from profiler.records.journal import STEP
from profiler.records.journal_notes import Collectives, LogLine, Question
from profiler.records.monitor_record import Call

# A call takes this long to make, and its data this long to arrive once all members have come.
CALL_SECONDS = 0.00002
TRANSFER_SECONDS = 0.0005
# Each step begins with this much work on every rank.
COMMON_WORK_SECONDS = 0.01
IN_TORCH = Location("/env/site-packages/torch/distributed/distributed_c10d.py", 3000, "all_reduce")
IN_A_QUEUE = Location("/env/lib/python3.11/queue.py", 171, "get")


class FakeRank(FakeJob):
    """One rank. Its actions are `work`, `wait_for_a_request`, `collective` and `message`."""

    def __init__(self, rank, world_size, began_ns, arrivals, monitor):
        self.rank = rank
        self._all_ranks = tuple(range(world_size))
        self._arrivals = arrivals
        """For each call, when its members came. All ranks share it."""
        self._calls_by_group = Counter()
        self._recorded = []
        self._messages = []
        self._waits = []
        folder = f"out/monitor/run/rank{rank:05d}"
        job = {"rank": rank, "world_size": world_size, "began_ns": began_ns, "monitor_folder": folder}
        super().__init__(job, **monitor)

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
        """Call a collective. With `meanwhile`, it is begun first, and only waited for after those actions."""
        members = members or self._all_ranks
        if self.rank not in members:
            return
        self._calls_by_group[group] += 1
        number = self._calls_by_group[group]
        unix_seconds = self.journal.description().unix_seconds(self.now)
        call = Call(unix_seconds, group, group, format_ranks(members), number, operation, "", is_pending=True)
        self._recorded.append(call)
        yield from self._meet(call, len(members), meanwhile)

    def message(self, sender, receiver):
        """Send or receive, if this rank is one of the two."""
        if self.rank == sender:
            call = message_call(self.now / 1e9, "0", "0", "send", self.rank, receiver, is_pending=True)
        elif self.rank == receiver:
            call = message_call(self.now / 1e9, "0", "0", "recv", self.rank, sender, is_pending=True)
        else:
            return
        self._calls_by_group[call.group] += 1
        self._messages.append(call)
        yield from self._meet(call, member_count=2)

    def stop(self):
        self._receive(Question("standing"))
        super().stop()

    def log(self):
        """Return what the watcher has had the rank log."""
        return "\n".join(message.text for message in self.messages if isinstance(message, LogLine))

    def _meet(self, call, member_count, meanwhile=()):
        """Yield until all members have made the call, and then move this rank's clock to the end of it."""
        arrivals = self._arrivals[call.group, self._calls_by_group[call.group]]
        arrivals.append(self.now)
        self._spend_in(IN_TORCH, CALL_SECONDS)
        for action in meanwhile:
            yield from action
        while len(arrivals) < member_count:
            yield
        began_ns = self.now
        wait_ns = max(max(arrivals) - began_ns, 0)
        self._spend_in(IN_TORCH, wait_ns / 1e9 + TRANSFER_SECONDS)
        # Python sees no wait for a collective that was begun earlier, as with torch's functional ones.
        if not meanwhile:
            self._waits.append((began_ns, self.now))
        call.is_pending = False

    def _spend_in(self, frame, seconds):
        self.stack_below = [frame]
        self.spend(seconds, TRAIN)
        self.stack_below = []

    def _receive(self, message):
        if message in (Question("collectives"), Question("standing")) and self.runs_python:
            answer = Collectives(
                step=self.journal.slots[STEP],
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
    """Run a job whose steps have `actions_of(rank, step)`. Return the run as analysis has it, and the ranks' logs."""
    monitor = {"hang_seconds": 2, "max_captures": 0, "ignore_steps": 2, **monitor}
    arrivals = defaultdict(list)
    began_ns = time.monotonic_ns()
    ranks = [FakeRank(rank, world_size, began_ns, arrivals, monitor) for rank in range(world_size)]

    def program(rank):
        for step in range(steps):
            rank.spend(COMMON_WORK_SECONDS)
            for action in actions_of(rank, step):
                yield from action
            rank.step()

    # The ranks take turns. Each runs until it has to wait for a peer.
    for _ in zip_longest(*map(program, ranks)):
        pass
    for rank in ranks:
        rank.stop()
    return analyse("out").runs[0], "\n".join(rank.log() for rank in ranks)
