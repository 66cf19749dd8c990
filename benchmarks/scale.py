"""1,024 ranks, simulated by varying the two real traces of the demo. One rank gets the slow one's."""

import gzip
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from isal import igzip

from benchmarks.scoring import exit_status, score, timed, whole_process
from profiler import analyse
from profiler.analysis.loading.stored import save_summary, summarise_file
from profiler.store.layout import RankFiles

VARIANTS = 16


def variants(trace):
    """The same work with other timings: each is stretched by up to 1%. Returns the text after the metadata."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    first = min(event["ts"] for event in events)
    for seed in range(VARIANTS):
        stretch = random.Random(seed).uniform(0.99, 1.01)
        moved = [
            event
            | {key: round((event[key] - first * (key == "ts")) * stretch, 3) for key in ("ts", "dur") if key in event}
            for event in events
        ]
        yield igzip.compress(json.dumps(moved, separators=(",", ":")).encode() + b"}")


def simulate(folder, ranks, straggler, healthy, slow):
    folder.mkdir()
    for rank in range(ranks):
        # Each host has its own clock.
        clock = 1_700_000_000 * 10**9 + random.Random(rank // 8).randrange(10**9)
        head = json.dumps(
            {
                "distributedInfo": {"rank": rank, "world_size": ranks},
                "host_name": f"node{rank // 8}",
                "baseTimeNanoseconds": clock,
            }
        )
        body = (slow if rank == straggler else healthy)[rank % VARIANTS]
        RankFiles(folder, rank).trace.write_bytes(gzip.compress(f'{head[:-1]}, "traceEvents": '.encode()) + body)


def summarise_on_its_node(folder, rank):
    files = RankFiles(folder, rank)
    save_summary(str(files.summary), summarise_file(str(files.trace)), files.trace.stat().st_size)


def main(folder):
    subprocess.run([sys.executable, "-m", "profiler", "demo", "-o", folder / "demo"], check=True, capture_output=True)
    healthy, slow = (list(variants(trace)) for trace in sorted(folder.rglob("*.pt.trace.json.gz")))
    stragglers = {128: 89, 1024: 716}
    for ranks, straggler in stragglers.items():
        simulate(folder / str(ranks), ranks, straggler, healthy, slow)

    # The two jobs take turns, since the machine's speed drifts.
    reading = Counter()
    turns = sorted((rank / ranks, ranks, rank) for ranks in stragglers for rank in range(ranks))
    for _, ranks, rank in turns:
        reading[ranks] += timed(partial(summarise_on_its_node, folder / str(ranks), rank))
    combining, peaks = {}, {}
    for ranks, straggler in stragglers.items():
        capture = folder / str(ranks)
        combining[ranks], peaks[ranks] = min(whole_process("-m", "profiler", "analyse", capture) for _ in range(3))
        (found,) = [finding for finding in analyse(capture).captures[0].findings if finding.id == "straggler"]
        score(f"{ranks} ranks: the planted straggler is named", found.ranks == [straggler], found.message, at_least=1)
    for stage, seconds in (("reading every trace", reading), ("combining the summaries", combining)):
        score(
            f"{stage}: time for each rank, of 128's",
            seconds[1024] / seconds[128] / 8,
            f"{seconds[1024]:.1f} s against {seconds[128]:.1f} s",
            at_most=1.2,
        )
    score("combining 1,024 summaries, GB", peaks[1024] / 1e9, at_most=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    sys.exit(exit_status())
