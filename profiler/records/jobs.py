"""Which runs are one job: those whose processes are below the same script of `profiler run`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from profiler.records.attempt import Launch
from profiler.records.control import JobChannel, find_jobs
from profiler.records.script import ScriptStatus, find_links, read_link, read_scripts


@dataclass
class ListedJob:
    """The runs in a control folder that are one job."""

    channels: list[JobChannel]
    """The one that was heard most recently comes last."""
    links: dict[str, list[Path]]
    """For each run under `profiler run`, the files that name its scripts."""

    @property
    def name(self) -> str:
        return min(channel.run for channel in self.channels)

    def has_run(self, name: str | None) -> bool:
        return any(channel.run == name for channel in self.channels)

    def launch_of(self, channel: JobChannel) -> Launch:
        links = self.links.get(channel.run)
        return read_link(links[0]) if links else Launch()

    def scripts(self) -> list[ScriptStatus]:
        script_ids = {path.stem for paths in self.links.values() for path in paths}
        return read_scripts(self.channels[0].statuses.parents[2], script_ids)

    def is_running(self) -> bool:
        """Return whether a rank or the script is alive. Between two rounds of a sweep, only the script is."""
        return any(map(has_live_rank, reversed(self.channels))) or any(script.is_alive for script in self.scripts())


def has_live_rank(channel: JobChannel) -> bool:
    return any(seen.alive for seen in channel.read_statuses().values())


def list_jobs(folder: Path) -> list[ListedJob]:
    """Return the jobs of a control folder, or of the one below a save_path. The most recently heard comes last."""
    channels = {channel.run: channel for channel in find_jobs(folder)}
    links = find_links(folder)
    scripts_by_run = {run: {path.stem for path in links.get(run, [])} for run in channels}
    return [
        ListedJob([channels[run] for run in runs], {run: links[run] for run in runs if run in links})
        for runs in group_runs(scripts_by_run)
    ]


def group_runs(scripts_by_run: Mapping[str, set[str]]) -> list[list[str]]:
    """Group the runs that share a script. Under torchrun each rank has a script, and their common run joins them.

    The runs keep their order, and the groups are in the order of their last runs.
    """
    runs_by_script = defaultdict(list)
    for run, script_ids in scripts_by_run.items():
        for script_id in script_ids:
            runs_by_script[script_id].append(run)

    positions = {run: position for position, run in enumerate(scripts_by_run)}
    groups = []
    grouped = set()
    for last_run in reversed(positions):
        if last_run in grouped:
            continue
        group = [last_run]
        grouped.add(last_run)
        for run in group:  # The list grows meanwhile.
            for script_id in scripts_by_run[run]:
                new_runs = [other for other in runs_by_script.pop(script_id, []) if other not in grouped]
                group += new_runs
                grouped.update(new_runs)
        groups.append(sorted(group, key=positions.__getitem__))
    return groups[::-1]
