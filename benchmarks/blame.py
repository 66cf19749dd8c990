"""Blame among thousands of simulated ranks, in tensor groups of 8, pipelines of 8, and data groups."""

import random

from benchmarks.running.figures import Median, Rate
from benchmarks.simulated_jobs import simulate, three_dimensional, work, write_traces
from benchmarks.timing import whole_process
from profiler import analyse
from profiler.analysis.loading.stored import save_summary, summarise_file
from profiler.storage.layout import RankFiles

MINUTES = 8
KINDS = {"512 and 4,096 ranks": 1}
FIGURES = [
    Rate("named", "The slow rank alone is named, at both sizes", at_least=1),
    Median("seconds", "`profiler analyse` of 4,096 ranks", unit=" s"),
    Median("growth", "Its time for each rank, of 512 ranks'", at_most=1.2),
    Median("gigabytes", "Its peak memory", at_most=1, unit=" GB"),
]


def summarise_on_its_node(files):
    """As each rank's worker does."""
    save_summary(str(files.summary), summarise_file(str(files.trace)), files.trace.stat().st_size)


def blame_of(folder):
    """The ranks of each straggler that `profiler analyse` names, its seconds, and its peak bytes."""
    named = [finding.ranks for finding in analyse(folder).captures[0].findings if finding.id == "straggler"]
    return named, *whole_process("-m", "profiler", "analyse", folder)


def one_job(folder, ranks, slow):
    programs = three_dimensional(8, 8, ranks // 64, lambda rank, _: [work("python", 12_000)] * (rank == slow))
    for rank, trace in enumerate(sorted(write_traces(folder, simulate(programs)).iterdir())):
        files = RankFiles(folder, rank)
        trace.rename(files.trace)
        summarise_on_its_node(files)
    named, seconds, peak = blame_of(folder)
    return named == [[slow]], seconds, peak


def trial(_kind, seed, folder):
    draw = random.Random(seed)
    few_are_right, few_seconds, _ = one_job(folder / "few", 512, draw.randrange(512))
    many_are_right, seconds, peak = one_job(folder / "many", 4096, draw.randrange(4096))
    return {
        "named": few_are_right and many_are_right,
        "seconds": seconds,
        "growth": seconds / few_seconds / 8,
        "gigabytes": peak / 1e9,
    }
