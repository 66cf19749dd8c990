"""Blame among thousands of simulated ranks, in tensor groups of 8, pipelines of 8, and data groups."""

import sys
import tempfile
from pathlib import Path

from benchmarks.scoring import exit_status, score, whole_process
from benchmarks.simulated_jobs import simulate, three_dimensional, work, write_traces
from profiler import analyse
from profiler.analysis.loading.stored import save_summary, summarise_file
from profiler.store.layout import RankFiles


def one_job(folder, ranks):
    slow = ranks * 7 // 10
    programs = three_dimensional(8, 8, ranks // 64, lambda rank, _: [work("python", 12_000)] * (rank == slow))
    for rank, trace in enumerate(sorted(write_traces(folder, simulate(programs)).iterdir())):
        # As each rank's worker does, on its own node.
        files = RankFiles(folder, rank)
        trace.rename(files.trace)
        save_summary(str(files.summary), summarise_file(str(files.trace)), files.trace.stat().st_size)
    found = [finding.ranks for finding in analyse(folder).captures[0].findings if finding.id == "straggler"]
    score(f"{ranks} ranks: the planted straggler alone is named", found == [[slow]], at_least=1)
    return min(whole_process("-m", "profiler", "analyse", folder) for _ in range(2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (few_seconds, few_peak), (seconds, peak) = (one_job(Path(scratch, str(ranks)), ranks) for ranks in (512, 4096))
    score(
        "time for each rank, of 512's",
        seconds / few_seconds / 8,
        f"{seconds:.1f} s against {few_seconds:.1f} s",
        at_most=1.2,
    )
    score("4,096 ranks, GB", peak / 1e9, f"512 ranks take {few_peak / 1e9:.2f}", at_most=1)
    sys.exit(exit_status())
