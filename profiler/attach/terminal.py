"""Print the answer of `profiler attach`."""

from collections import defaultdict

from rich.console import Console

from profiler.attach.answer import Attached, AttachedProcess, DifferingRank, Group
from profiler.common.ranks import format_ranks
from profiler.common.stacks import is_user_code
from profiler.common.units import counted
from profiler.report.console import new_table, say
from profiler.report.lines import render_lines

_MAX_LINES = 10
_MAX_LINES_OF_OTHERS = 3
_MAX_LISTED_PIDS = 4
# Below this, the split of a line can be off by a tenth of it or more.
_FEW_LOOKS = 30


def render_attached(answer: Attached, console: Console) -> None:
    ranks = [process for process in answer.processes if process.rank is not None]
    say(console, f"Sampled process {answer.pid} for {answer.seconds:.1f} s, from outside.")
    if answer.differing_rank:
        say(console, _difference_text(answer.differing_rank, len(ranks)), "bold")
    elif len(ranks) > 1:
        say(console, f"None of the {len(ranks)} ranks stands out from the others.", "bold")

    _render_group(answer, console, _MAX_LINES)
    if answer.looks < _FEW_LOOKS:
        looks = counted(answer.looks, "sample")
        say(console, f"The split between operators and waiting rests on only {looks}. Add --seconds for more.")
    for group in answer.others:
        _render_group(group, console, _MAX_LINES_OF_OTHERS)
    if len(answer.processes) > 1:
        console.print()
        console.print(new_table(["Role", "Process", "Mostly at", "Cores"], _process_rows(answer), text_columns=3))


def _difference_text(difference: DifferingRank, rank_count: int) -> str:
    others = "the other rank spends" if rank_count == 2 else "the others spend"
    text = (
        f"Rank {difference.rank} differs: it spends {difference.share:.0%} of its time at {difference.where}, "
        f"where {others} {difference.others_share:.0%}."
    )
    if difference.others_wait is not None:
        text += f" It holds the job back: {others} {difference.others_wait:.0%} of the time waiting."
    return text


def _render_group(group: Group, console: Console, max_lines: int) -> None:
    console.print()
    name = group.name[0].upper() + group.name[1:]
    say(console, f"{name}: running for {group.busy:.0%} of the time", "bold underline")
    render_lines(group, console, max_lines)


def _process_rows(answer: Attached) -> list[list[str]]:
    """Return a row for each role. The differing rank has one of its own."""
    differing_pid = answer.differing_rank.pid if answer.differing_rank else None
    alike: defaultdict[tuple[str, bool, bool], list[AttachedProcess]] = defaultdict(list)
    for process in answer.processes:
        alike[process.role, process.rank is None, process.pid == differing_pid].append(process)
    rows = []
    for (role, _, _), processes in alike.items():
        ranks = [process.rank for process in processes if process.rank is not None]
        pids = ", ".join(str(process.pid) for process in processes[:_MAX_LISTED_PIDS])
        if len(processes) > _MAX_LISTED_PIDS:
            pids += f" and {len(processes) - _MAX_LISTED_PIDS} more"
        busiest = max(processes, key=lambda process: process.cores)
        has_user_line = busiest.lines and busiest.lines[0].location and is_user_code(busiest.lines[0].location.file)
        where = busiest.lines[0].where if has_user_line else ""
        cores = sum(process.cores for process in processes)
        rows.append([f"{role}, rank {format_ranks(ranks)}" if ranks else role, pids, where, f"{cores:.2f}"])
    return rows
