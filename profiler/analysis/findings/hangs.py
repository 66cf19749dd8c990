"""A job that stands still, hangs, or has lost a rank. analysis/model/deadlock.py works out who is to blame."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler.analysis.findings.fixes import define_fix, fix_for
from profiler.analysis.findings.problem import Description, Evidence, Problem
from profiler.analysis.findings.wording import Wording, agreeing, sentences
from profiler.analysis.model.deadlock import Condition, Deadlock, Standing, find_deadlock
from profiler.analysis.rank_summary import Place
from profiler.common.stacks import innermost_lines_with_user_line
from profiler.common.units import counted, long_time, ranks_label
from profiler.records.monitor_record import QUIET_STATES, Hang, MonitorRecord, Standstill

_MAX_HANGS = 3
_MAX_LISTED_GROUPS = 4
_MAX_LISTED_WAITS = 2
_MAX_LISTED_FRAMES = 8

FIND_WHAT_BLOCKS = define_fix(
    "find_what_blocks",
    "Look at what it waits for there, such as storage or a lock, and at its log and host.",
    treats={"deadlock": ["blocked"]},
)
MATCH_COLLECTIVES = define_fix(
    "match_collectives",
    "Every rank of a group must make the same collectives in the same order. Look for one under a condition that "
    "differs between ranks, or for data that runs out on one of them.",
    treats={"deadlock": ["calls_do_not_match"]},
)
CHECK_DEVICE = define_fix(
    "check_device",
    "Look in that host's system log for an Xid error, and for a kernel of your own that may never end.",
    treats={"deadlock": ["stuck_gpu"]},
)
CHECK_NETWORK = define_fix(
    "check_network",
    "Check the network, and each host's log for a GPU error. If it is not set yet, TORCH_NCCL_ENABLE_TIMING=1 lets a "
    "stuck GPU be named.",
    treats={"deadlock": ["nobody_missing"]},
)
LAUNCH_ALL_RANKS = define_fix(
    "launch_all_ranks",
    "Check that every rank is launched, as by torchrun or srun, with the same world size, MASTER_ADDR and MASTER_PORT. "
    "A rank on a host that does not share save_path leaves no record here, so look in its log.",
    treats={"deadlock": ["rendezvous"]},
)
FIND_CAUSE_OF_DEATH = define_fix(
    "find_cause_of_death",
    "Look in that host's system log for the out-of-memory killer, and in that rank's log for a crash.",
)


@dataclass(kw_only=True)
class Hung(Problem):
    """One hang of the job. Its cause is `ended` if the job went on afterwards."""

    deadlock: Deadlock
    step: int | None = None
    seconds: float | None = None
    """How long it lasted, if it has ended."""
    is_order_known: bool = True
    """Whether the ranks' notes say who waited for whom."""
    without_dump: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, deadlock: Deadlock) -> "Hung":
        blamed = deadlock.blamed_line_of
        return cls(
            id="hang",
            ranks=sorted(culprit.rank for culprit in deadlock.culprits),
            share=1.0,
            fix=fix_for("deadlock", deadlock.reason),
            place=Place.of_line(blamed.where, blamed.location) if blamed else None,
            deadlock=deadlock,
        )

    @property
    def has_ended(self) -> bool:
        return self.cause == "ended"

    def describe(self, wording: Wording) -> Description:
        lines = self._what_hangs(wording)
        if not self.is_order_known:
            lines.append("Which waits for which was not recorded.")
        if self.without_dump:
            lines.append(f"{ranks_label(self.without_dump)} left no readable dump, and may be at fault too.")

        evidence = []
        if self.has_ended:
            lasted = f" for {long_time(self.seconds)}" if self.seconds else ""
            evidence.append(f"The job hung in step {self.step}{lasted}, and went on.")
        elif self.step is not None:
            evidence.append(f"The job has stood still since step {self.step}.")
        deadlock = self.deadlock
        evidence += _stacks(deadlock.culprits + deadlock.waiting + deadlock.behind, wording)
        return Description(" ".join(lines), evidence)

    def _what_hangs(self, wording: Wording) -> list[str]:
        deadlock = self.deadlock
        if deadlock.unheard:
            return [f"Ranks wait for {ranks_label(deadlock.unheard).lower()}, of which nothing more is known."]
        if deadlock.calls_differ:
            return [*_who_is_in_which_call(deadlock.waiting), "Their calls do not match."]
        if not deadlock.culprits and not wording.has_ranks and deadlock.reason == "rendezvous":
            return [f"The job waits for other ranks {_in_call(deadlock.waiting[0])}. Which are missing is not known."]
        if not deadlock.culprits:
            nobody = "No rank is seen to be missing, so which is at fault cannot be told."
            return [*_who_is_in_which_call(deadlock.waiting), nobody]

        lines = _who_holds_up_whom(deadlock, wording)
        if deadlock.waiting:
            return lines
        if not self.has_ended:
            if not wording.has_ranks:
                lines[0] = f"It {_condition_clause(deadlock.culprits[0])}."
            return ["The job is hung.", *lines]
        if self.place:
            who = wording.subject([culprit.rank for culprit in deadlock.culprits])
            return [f"{who} hung at {self.place.where}, and went on."]
        return lines


@dataclass(kw_only=True)
class LostRanks(Problem):
    """On gloo a dead rank hangs nobody: its peers end with an error."""

    ended: str | None
    """How the first of them ended, in words."""
    survivors: list[int]
    step: int

    def describe(self, wording: Wording) -> Description:
        how = how_it_ended(self.ended) if self.ended else "died without a word"
        message = (
            f"{ranks_label(self.ranks)} {how}. "
            f"{ranks_label(self.survivors)} then ended in step {self.step}, with a broken connection."
        )
        return Description(message, [])


def find_hangs(evidence: Evidence) -> list[Problem]:
    """Return the latest hangs first. Ranks that were lost come before them, unless a hang still goes on."""
    hangs: list[Hung] = []
    for notes in reversed(_episodes(evidence.records)):
        is_hang = any(note.state not in QUIET_STATES for note in notes.values())
        if is_hang and len(hangs) < _MAX_HANGS:
            hangs.append(_judge(notes, evidence))
    lost = _find_lost_ranks(evidence) if all(hang.has_ended for hang in hangs) else None
    return [lost, *hangs] if lost else [*hangs]


def _episodes(records: list[MonitorRecord]) -> list[dict[int, Hang]]:
    """Group the ranks' notes that overlap in time, as they are of one hang. Notes without times go by their step."""
    notes = [(record.rank, note) for record in records for note in record.hangs]
    notes.sort(key=lambda pair: (pair[1].noticed_at, pair[1].step))
    episodes: list[dict[int, Hang]] = []
    episode_end = -1.0
    for rank, note in notes:
        if note.noticed_at:
            start = note.noticed_at
            end = note.ended_at or math.inf
        else:
            start = end = note.step
        if start > episode_end or rank in episodes[-1]:
            episodes.append({})
            episode_end = start
        episodes[-1][rank] = note
        episode_end = max(episode_end, end)
    return episodes


def _judge(notes: dict[int, Hang], evidence: Evidence) -> Hung:
    """Judge one hang from the ranks' notes of it, and from what became of the ranks that left none."""
    noticed_at = max(note.noticed_at for note in notes.values())
    has_times = bool(noticed_at)
    standings = []
    excused = []
    for record in evidence.records:
        if note := notes.get(record.rank):
            standings.append(_standing(record.rank, note))
        elif record.ended and record.written_at <= noticed_at:
            condition: Condition = "died" if record.was_killed else "stopped"
            standings.append(Standing(rank=record.rank, step=record.step, condition=condition, ended=record.ended))
        elif record.rank in evidence.alive_ranks or record.written_at > noticed_at or not has_times:
            excused.append(record.rank)
        else:
            standings.append(Standing(rank=record.rank, step=record.step, condition="silent"))
    if any(note.is_at_rendezvous for note in notes.values()):
        world_size = max(record.world_size for record in evidence.records)
        missing = set(range(world_size)) - {record.rank for record in evidence.records}
        standings += [Standing(rank=rank, condition="no_record") for rank in sorted(missing)]
    if not any(standing.waits or standing.calls for standing in standings):
        # Nobody waits for another rank, so those without a note have no part in it.
        standings = [standing for standing in standings if standing.rank in notes]

    hung = Hung.of(find_deadlock(standings, excused))
    first = min(notes.values(), key=lambda note: note.began_at)
    hung.step = first.step
    if not has_times and len(notes) > 1:
        hung.is_order_known = False
        hung.ranks = []
    if not has_times or all(note.ended_at for note in notes.values()):
        hung.cause = "ended"
        hung.seconds = max(note.ended_at or 0 for note in notes.values()) - first.began_at
        run_seconds = max(record.written_at - record.began_at for record in evidence.records)
        hung.share = min(hung.seconds / run_seconds, 1.0) if run_seconds > 0 else 0.0
    return hung


def _standing(rank: int, note: Hang) -> Standing:
    standing = Standing(
        rank=rank,
        calls=note.calls,
        where=note.where,
        location=note.location,
        stack=note.stack,
        step=note.step,
        waits=note.state in ("peers", "listening"),
        stack_age_seconds=note.stack_age_seconds,
        is_at_rendezvous=note.is_at_rendezvous,
    )
    if note.state == "suspended":
        standing.condition = "suspended"
    elif note.state == "native":
        standing.condition = "native"
    return standing


def _find_lost_ranks(evidence: Evidence) -> LostRanks | None:
    survivors = [record for record in evidence.records if record.has_lost_a_peer]
    if not survivors:
        return None
    noticed_at = min(record.written_at for record in survivors)

    def died_first(record: MonitorRecord) -> bool:
        # Once one rank has failed, a launcher sends SIGTERM to the rest. So SIGTERM only counts if it came earlier.
        if record.was_killed and not record.got_sigterm:
            return True
        return (record.was_killed or not record.ended) and record.written_at < noticed_at

    dead = [record for record in evidence.records if record.rank not in evidence.alive_ranks and died_first(record)]
    if not dead:
        return None
    return LostRanks(
        id="hang",
        ranks=[record.rank for record in dead],
        share=1.0,
        fix=FIND_CAUSE_OF_DEATH,
        ended=dead[0].ended,
        survivors=[record.rank for record in survivors],
        step=survivors[0].step,
    )


def warn_of_idle_server(records: list[MonitorRecord], wording: Wording) -> list[str]:
    """Say which ranks are taken for an idle server, since a stuck queue would look the same."""
    latest_notes = {record.rank: record.hangs[-1] for record in records if record.hangs}
    idle = {rank: note for rank, note in latest_notes.items() if note.state == "idle" and not note.ended_at}
    if not idle:
        return []
    note = next(iter(idle.values()))
    return [
        f"{wording.subject(list(idle))} {agreeing(len(idle), 'has', 'have')} been waiting for a request since step "
        f"{note.step}, at {note.where}. That is taken for an idle server, and no hang."
    ]


def describe_standstill(records: list[MonitorRecord], wording: Wording) -> str:
    """Say which ranks of a living job stand still, for how long and where. Return "" if none does.

    Ranks that only wait for one that works, or for an idle server, do not stand still.
    """
    still = [(record, record.standstill) for record in records if record.standstill and not record.ended]
    is_whole_job = len(still) >= max(len(records), *(record.world_size for record in records))
    by_themselves = [(record, standstill) for record, standstill in still if not standstill.may_wait_for_peers]
    if not (is_whole_job or by_themselves):
        return ""
    record, standstill = min(by_themselves or still, key=lambda pair: (pair[1].is_busy, pair[1].began_at))
    ranks = [other.rank for other, same in by_themselves or still if same.where == standstill.where]
    if is_whole_job and len(ranks) == len(records):
        subject = "The job has"
    else:
        subject = f"{ranks_label(ranks)} {agreeing(len(ranks), 'has', 'have')}"
    length = long_time(record.written_at - standstill.began_at)
    place = _place_of_standstill(standstill)
    if standstill.is_busy:
        text = f"{subject} been busy for {length} {place}, in step {record.step}."
        text += " That is a long computation, or an endless one."
    else:
        text = f"{subject} stood still for {length}, {place}, in step {record.step}."
    if wording.has_ranks and not by_themselves:
        return sentences(text, "Every rank may be waiting for another.")
    waiting = [other.rank for other, same in still if same.may_wait_for_peers]
    if waiting:
        return sentences(text, f"{ranks_label(waiting)} {agreeing(len(waiting), 'waits', 'wait')} meanwhile.")
    return text


def note_on_last_standstill(record: MonitorRecord) -> str:
    """Say where a rank had been standing still when it was killed or failed, or return ""."""
    standstill = record.standstill
    if standstill is None or standstill.is_busy:
        return ""
    length = long_time(record.written_at - standstill.began_at)
    return f"It had stood still for {length}, {_place_of_standstill(standstill)}."


def _place_of_standstill(standstill: Standstill) -> str:
    return f"at {standstill.where}" if standstill.where else "in native code that holds the GIL"


def how_it_ended(ended: str) -> str:
    """Fit a record's `ended`, which is a clause about "the job", to another subject such as "Rank 3"."""
    return ended.removeprefix("the job ")


def _who_is_in_which_call(standings: list[Standing]) -> list[str]:
    """Return a sentence for each call, the rarest first."""
    lines: list[str] = []
    for call, group in _grouped(standings, _in_call_with_details)[:_MAX_LISTED_GROUPS]:
        lines.insert(0, f"{ranks_label(_ranks_of(group))} {agreeing(len(group), 'is', 'are')} {call}.")
    return lines


def _who_holds_up_whom(deadlock: Deadlock, wording: Wording) -> list[str]:
    lines = []
    for _, group in _grouped(deadlock.culprits, _condition_clause)[:_MAX_LISTED_GROUPS]:
        lines.append(f"{wording.subject(_ranks_of(group))} {_condition_clause(group[0], len(group))}.")
    culprits = agreeing(len(deadlock.culprits), "it", "them")
    for call, group in _grouped(deadlock.waiting, _in_call)[:_MAX_LISTED_WAITS]:
        lines.append(f"{ranks_label(_ranks_of(group))} {agreeing(len(group), 'waits', 'wait')} for {culprits} {call}.")
    if behind := sorted(_ranks_of(deadlock.behind)):
        lines.append(f"{ranks_label(behind)} {agreeing(len(behind), 'waits', 'wait')} behind those.")
    return lines


def _condition_clause(standing: Standing, rank_count: int = 1) -> str:
    """Complete "Rank 3 ...", or "Ranks 3-5 ..." for a larger count."""
    is_ = agreeing(rank_count, "is", "are")
    has = agreeing(rank_count, "has", "have")
    where = standing.where
    match standing.condition:
        case "no_record":
            return f"{has} left no record"
        case "died":
            return f"{has} died in step {standing.step}: {standing.ended}"
        case "stopped":
            return f"{has} stopped after {counted(standing.step or 0, 'step')}, since {standing.ended}"
        case "silent":
            return f"{has} not been heard from since step {standing.step} or soon after, and may be dead or frozen"
        case "suspended":
            return f"{is_} suspended, by a signal or a debugger"
        case "native" if standing.stack_age_seconds is not None:
            age = long_time(standing.stack_age_seconds)
            return f"{is_} in native code that holds the GIL. The last stack sample, from {age} earlier, is at {where}"
        case "native":
            return f"{is_} at {where}, in native code that holds the GIL"
        case "device":
            return f"{has} a GPU that is stuck in a kernel before its next collective"
        case "last_call":
            return f"{has} not come, and made the last call at {where}"
    return f"{is_} at {where}" if where else f"{has} not come"


def _in_call(standing: Standing) -> str:
    call = standing.stuck_in
    if standing.is_at_rendezvous:
        return f"at the rendezvous, at {standing.where}" if standing.where else "at the rendezvous"
    if call is None:
        return f"at {standing.where}" if standing.where else "in a collective"
    if call.number:
        return f"in {call.operation} {call.number} of group {call.label}"
    return f"in a {call.operation}"


def _in_call_with_details(standing: Standing) -> str:
    text = _in_call(standing)
    if standing.sizes:
        text += f", with sizes {standing.sizes}"
    if standing.step is not None:
        text += f", in step {standing.step}"
    return text


def _grouped(standings: list[Standing], describe: Callable[[Standing], str]) -> list[tuple[str, list[Standing]]]:
    """Group the ranks of which the same would be said, largest group first."""
    groups = defaultdict(list)
    for standing in standings:
        groups[describe(standing)].append(standing)
    return sorted(groups.items(), key=lambda pair: -len(pair[1]))


def _ranks_of(standings: list[Standing]) -> list[int]:
    return [standing.rank for standing in standings]


def _stacks(standings: list[Standing], wording: Wording) -> list[str]:
    """Return a line for each different stack, in the order given."""
    ranks_by_stack: defaultdict[str, set[int]] = defaultdict(set)
    for standing in standings:
        if standing.stack:
            frames = innermost_lines_with_user_line(standing.stack, standing.where, _MAX_LISTED_FRAMES)
            ranks_by_stack[" > ".join(frames)].add(standing.rank)
    lines = []
    for stack, ranks in list(ranks_by_stack.items())[:_MAX_LISTED_GROUPS]:
        label = ranks_label(sorted(ranks)) if wording.has_ranks else "Stack"
        lines.append(f"{label}: {stack}")
    if len(ranks_by_stack) > len(lines):
        lines.append(f"And {len(ranks_by_stack) - len(lines)} other stacks.")
    return lines
