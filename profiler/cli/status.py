"""`profiler status`."""

from typing import Any

import msgspec

from profiler.cli.jobs import ControlFolder, JobName, choose_job
from profiler.cli.shared import Json, print_json
from profiler.ranks import parse_ranks
from profiler.report.console import new_console, new_table, say
from profiler.store.control import SeenStatus


def command(folder: ControlFolder, job: JobName = None, as_json: Json = False) -> None:
    """Show each rank's step, speed, state and last error."""
    channel = choose_job(folder, job, must_be_running=False)
    statuses = channel.read_statuses()
    expected = next((parse_ranks(seen.status.listening_ranks) for seen in statuses.values()), ())
    ranks = [_describe(rank, statuses.get(rank)) for rank in sorted({*expected, *statuses})]
    if as_json:
        print_json({"job": channel.run, "ranks": ranks})
        return
    console = new_console()
    say(console, f"Job {channel.run}", "bold")
    rows = [
        [
            str(rank["rank"]),
            rank["host"] or "-",
            rank["state"],
            _figure(rank["step"], "d"),
            _figure(rank["steps_per_second"], ".3g"),
            _figure(rank["age_seconds"], ".0f"),
        ]
        for rank in ranks
    ]
    console.print(new_table(["Rank", "Host", "State", "Step", "Steps/s", "Heard (s ago)"], rows, text_columns=3))
    for rank in ranks:
        if rank["last_error"]:
            say(console, f"Rank {rank['rank']}, last error: {rank['last_error']}", "yellow")


def _describe(rank: int, seen: SeenStatus | None) -> dict[str, Any]:
    shown = ("host", "pid", "step", "steps_per_second", "last_error")
    if seen is None:
        return {"rank": rank, "state": "silent", "age_seconds": None, **dict.fromkeys(shown)}
    status = msgspec.structs.asdict(seen.status)
    return {
        "rank": rank,
        "state": "silent" if seen.silent else seen.status.state,
        "age_seconds": seen.age_seconds,
        **{key: status[key] for key in shown},
    }


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
