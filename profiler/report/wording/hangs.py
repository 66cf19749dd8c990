"""What is said of a job that hangs, or has lost a rank."""

from collections import defaultdict
from collections.abc import Callable

from profiler.analysis.standings import Deadlock, LostRanks, Standing
from profiler.analysis.summary import Finding
from profiler.common.stacks import with_own_line
from profiler.common.units import counted, long_time, ranks_label
from profiler.records.monitor_record import Hang
from profiler.report.wording.terms import Job, agreeing

_MAX_GROUPS = 4
_ADVICE = {
    "find_what_blocks": "Look at what it waits for there, such as storage or a lock, and at its log and host.",
    "match_collectives": "Every rank of a group must make the same collectives in the same order. Look for one under a "
    "condition that differs between ranks, or for data that runs out on one of them.",
    "check_device": "Look in that host's system log for an Xid error, and for a kernel of your own that may never end.",
    "check_network": "Check the network, and each host's log for a GPU error. If it is not set yet, "
    "TORCH_NCCL_ENABLE_TIMING=1 lets a stuck GPU be named.",
    "find_cause_of_death": "Look in that host's system log for the out-of-memory killer, and in that rank's log for a "
    "crash.",
}


def hang_finding(hang: Deadlock, job: Job) -> Finding:
    if hang.unheard and not hang.culprits:
        lines = [f"Ranks wait for {ranks_label(hang.unheard).lower()}, of which nothing more is known."]
    elif hang.calls_differ or not hang.culprits:
        lines = [
            f"{ranks_label(ranks)} {agreeing(len(ranks), 'is', 'are')} {text}."
            for text, ranks in _grouped(hang.waiting, _in_its_call)
        ]
        lines = lines[:_MAX_GROUPS][::-1]
        lines.append(
            "Their calls do not match."
            if hang.calls_differ
            else "No rank is seen to be missing, so which is at fault cannot be told."
        )
    else:
        lines = _who_holds_up_whom(hang, job)
    if hang.culprits and not (hang.waiting or hang.has_ended):
        lines.insert(0, "The job is hung.")
        lines[1] = lines[1] if job.has_ranks else f"It {_condition(hang.culprits[0], 1)}."
    elif hang.culprits and not hang.waiting and hang.where:
        lines = [f"{job.subject([one.rank for one in hang.culprits])} hung at {hang.where}, and went on."]
    lines += ["Which waits for which was not recorded."] * (not hang.is_order_known)
    lines += [f"{ranks_label(hang.absent)} left no readable dump, and may be at fault too."] if hang.absent else []
    evidence = _stacks(hang.culprits + hang.waiting + hang.behind, job)
    if hang.has_ended:
        lasted = f" for {long_time(hang.seconds)}" if hang.seconds else ""
        evidence.insert(0, f"The job hung in step {hang.step}{lasted}, and went on.")
    elif hang.step is not None:
        evidence.insert(0, f"The job has stood still since step {hang.step}.")
    return Finding(
        id="hang",
        fix=hang.fix,
        ranks=sorted(one.rank for one in hang.culprits) if hang.is_order_known else [],
        where=hang.where,
        share=hang.share,
        message=" ".join(lines),
        advice=_ADVICE[hang.fix],
        evidence=evidence,
        cause="ended" if hang.has_ended else None,
    )


def lost_ranks_finding(lost: LostRanks) -> Finding:
    message = (
        f"{ranks_label(lost.ranks)} {how_it_ended(lost.how) if lost.how else 'died without a word'}. "
        f"{ranks_label(lost.survivors)} then ended in step {lost.step}, with a broken connection."
    )
    fix = "find_cause_of_death"
    return Finding(id="hang", fix=fix, ranks=lost.ranks, share=1.0, message=message, advice=_ADVICE[fix])


def how_it_ended(stored: str) -> str:
    """A record's `ended` is stored as a clause about "the job"."""
    return stored.removeprefix("the job ")


def idle_server(ranks: list[int], note: Hang, job: Job) -> str:
    verb = agreeing(len(ranks), "has", "have")
    return (
        f"{job.subject(ranks)} {verb} been waiting for a request since step {note.step}, at {note.where}. That is "
        "taken for an idle server, and no hang."
    )


def _who_holds_up_whom(hang: Deadlock, job: Job) -> list[str]:
    lines = []
    for _, ranks in _grouped(hang.culprits, lambda one: _condition(one, 1))[:_MAX_GROUPS]:
        first = next(one for one in hang.culprits if one.rank == ranks[0])
        lines.append(f"{job.subject(ranks)} {_condition(first, len(ranks))}.")
    for text, ranks in _grouped(hang.waiting, _in_call)[:2]:
        whom = agreeing(len(hang.culprits), "it", "them")
        lines.append(f"{ranks_label(ranks)} {agreeing(len(ranks), 'waits', 'wait')} for {whom} {text}.")
    if behind := sorted(one.rank for one in hang.behind):
        lines.append(f"{ranks_label(behind)} {agreeing(len(behind), 'waits', 'wait')} behind those.")
    return lines


def _condition(one: Standing, count: int) -> str:
    """Completes "Rank 3 ...", or "Ranks 3-5 ..." for a larger count."""
    is_, has = agreeing(count, "is", "are"), agreeing(count, "has", "have")
    if one.state == "native" and one.stack_age_seconds is not None:
        age = long_time(one.stack_age_seconds)
        return f"{is_} in native code that holds the GIL. The last stack sample, from {age} earlier, is at {one.where}"
    return {
        "no_record": f"{has} left no record",
        "died": f"{has} died in step {one.step}: {one.ended}",
        "stopped": f"{has} stopped after {counted(one.step or 0, 'step')}, since {one.ended}",
        "silent": f"{has} not been heard from since step {one.step} or soon after, and may be dead or frozen",
        "suspended": f"{is_} suspended, by a signal or a debugger",
        "native": f"{is_} at {one.where}, in native code that holds the GIL",
        "device": f"{has} a GPU that is stuck in a kernel before its next collective",
        "last_call": f"{has} not come, and made the last call at {one.where}",
    }.get(one.state or "", f"{is_} at {one.where}" if one.where else f"{has} not come")


def _in_call(one: Standing) -> str:
    if (call := one.stuck_in) is None:
        return f"at {one.where}" if one.where else "in a collective"
    return f"in {call.operation} {call.number} of group {call.label}" if call.number else f"in a {call.operation}"


def _in_its_call(one: Standing) -> str:
    sizes = f", with sizes {one.sizes}" if one.sizes else ""
    return f"{_in_call(one)}{sizes}{f', in step {one.step}' if one.step is not None else ''}"


def _grouped(standings: list[Standing], describe: Callable[[Standing], str]) -> list[tuple[str, list[int]]]:
    """Largest first."""
    groups = defaultdict(list)
    for one in standings:
        groups[describe(one)].append(one.rank)
    return sorted(groups.items(), key=lambda pair: -len(pair[1]))


def _stacks(standings: list[Standing], job: Job) -> list[str]:
    """Equal stacks are told once, in the order given."""
    ranks: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
    for one in standings:
        if one.stack:
            ranks[tuple(with_own_line(one.stack, one.where, 8))].add(one.rank)
    lines = [
        f"{ranks_label(sorted(own)) if job.has_ranks else 'Stack'}: {' > '.join(stack)}" for stack, own in ranks.items()
    ]
    return lines[:_MAX_GROUPS] + [f"And {len(lines) - _MAX_GROUPS} other stacks."] * (len(lines) > _MAX_GROUPS)
