"""1,024 ranks, simulated by varying the two real traces of the demo. One rank gets the slow one's."""

import gzip
import json
import random
import sys
from collections import Counter
from functools import partial

from isal import igzip

from benchmarks.blame import blame_of, summarise_on_its_node
from benchmarks.running.figures import Median, Rate
from benchmarks.timing import output_of, timed
from profiler.storage.layout import RankFiles

MINUTES = 10
KINDS = {"128 and 1,024 ranks": 1}
FIGURES = [
    Rate("named", "The slow rank alone is named, at both sizes", at_least=1),
    Median("reading", "Reading 1,024 traces, in one process", unit=" s"),
    Median("reading growth", "Its time for each rank, of 128 ranks'", at_most=1.2),
    Median("combining", "Combining their summaries", unit=" s"),
    Median("combining growth", "Its time for each rank, of 128 ranks'", at_most=1.2),
    Median("gigabytes", "Its peak memory", at_most=1, unit=" GB"),
]
FEW = 128
MANY = 1024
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


def trial(_kind, seed, folder):
    output_of([sys.executable, "-m", "profiler", "demo", "-o", folder / "demo"])
    healthy, slow = (list(variants(trace)) for trace in sorted(folder.rglob("*.pt.trace.json.gz")))
    draw = random.Random(seed)
    stragglers = {ranks: draw.randrange(ranks) for ranks in (FEW, MANY)}
    for ranks, straggler in stragglers.items():
        simulate(folder / str(ranks), ranks, straggler, healthy, slow)

    # The two jobs take turns, since the machine's speed drifts.
    reading = Counter()
    turns = sorted((rank / ranks, ranks, rank) for ranks in stragglers for rank in range(ranks))
    for _, ranks, rank in turns:
        reading[ranks] += timed(partial(summarise_on_its_node, RankFiles(folder / str(ranks), rank)))
    few_named, few_seconds, _ = blame_of(folder / str(FEW))
    many_named, seconds, peak = blame_of(folder / str(MANY))
    return {
        "named": few_named == [[stragglers[FEW]]] and many_named == [[stragglers[MANY]]],
        "reading": reading[MANY],
        "reading growth": reading[MANY] / reading[FEW] * FEW / MANY,
        "combining": seconds,
        "combining growth": seconds / few_seconds * FEW / MANY,
        "gigabytes": peak / 1e9,
    }
