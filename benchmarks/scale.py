"""1,024 ranks, simulated by varying the two real traces of the demo. One rank gets the slow one's."""

import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from isal import igzip

from benchmarks.scoring import score, timed, whole_process
from profiler import analyse
from profiler.analysis.stored import save_summary, summarise_file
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


def summarise_on_each_node(folder, ranks):
    for files in (RankFiles(folder, rank) for rank in range(ranks)):
        save_summary(str(files.summary), summarise_file(str(files.trace)), files.trace.stat().st_size)


def main(folder):
    subprocess.run([sys.executable, "-m", "profiler", "demo", "-o", folder / "demo"], check=True, capture_output=True)
    healthy, slow = (list(variants(trace)) for trace in sorted(folder.rglob("*.pt.trace.json.gz")))
    figures = {}
    for ranks in (128, 1024):
        capture, straggler = folder / str(ranks), ranks * 7 // 10
        simulate(capture, ranks, straggler, healthy, slow)
        reading = timed(lambda capture=capture, ranks=ranks: summarise_on_each_node(capture, ranks))
        figures[ranks] = (reading, *min(whole_process("-m", "profiler", "analyse", capture) for _ in range(3)))
        (found,) = [finding for finding in analyse(capture).captures[0].findings if finding.id == "straggler"]
        score(f"{ranks} ranks: the planted straggler is named", found.ranks == [straggler], found.message, at_least=1)
        shutil.rmtree(capture)
    for at, stage in enumerate(("reading every trace in one process", "combining the summaries")):
        small, large = figures[128][at], figures[1024][at]
        score(
            f"{stage}: time for each rank, of 128's",
            large / small / 8,
            f"{large:.1f} s against {small:.1f} s",
            at_most=1.2,
        )
    score("combining 1,024 summaries, GB", figures[1024][2] / 1e9, at_most=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
