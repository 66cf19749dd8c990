"""A large trace that is read on two cores gives what it gives on one."""

import gzip
import random
from pathlib import Path

import pytest
from built_traces import event, launch, step, write
from support import python

# It prints whether the child's half was used.
ANALYSE = """
import sys, msgspec, profiler
from profiler.trace.formats.chrome.reader import TableBuilder
used, extend = [], TableBuilder.extend
TableBuilder.extend = lambda *arguments: used.append(extend(*arguments))
two, one = (msgspec.json.encode(profiler.analyse(sys.argv[1], processes=count)) for count in (None, 1))
assert two == one
print(len(used))
"""


def large_trace():
    draw, events = random.Random(0), [step(1, 1, 2_000_000)]
    for number in range(12_000):
        at, name = 10 + number * 100, f"aten::op{number // 500}"
        events += launch(name, at, f"kernel{number // 700}", at + 10, 50, stream=7 + number // 4000)
        events[-3]["args"] = {"Input Dims": [[number // 300, 8]], "noise": draw.randbytes(200).hex()}
        memory = {
            "Bytes": 64,
            "Total Allocated": 64 * number,
            "Addr": number,
            "Device Type": 1,
            "Device Id": number // 9000,
        }
        events.append(event("[memory]", at + 1, 0, "cpu_instant_event", **memory))
        if number % 2000 == 0:
            events += launch(
                "c10d::allreduce_", at + 20, "ncclKernel_AllReduce", at + 60, 30, **{"In msg nelems": number}
            )
            events.append(event("odd", at, 5, "unheard_of"))
    return events


def damaged_at(share):
    def damage(text):
        at = text.index(b'"dur"', int(len(text) * share))
        return text[:at] + b"\0\0" + text[at:]

    return damage


@pytest.mark.parametrize(
    ("change", "is_split"),
    [
        (bytes, True),
        (gzip.compress, True),
        (lambda text: text[:-100_000], True),
        (damaged_at(0.9), True),
        (damaged_at(0.1), False),
        (lambda text: text.replace(b'"ph": "X"', b'"ph": "B"', 1).replace(b', "dur": 2000000', b""), False),
    ],
    ids=["plain", "gzip", "cut", "damaged late", "damaged early", "a begin without an end"],
)
def test_both_ways_give_the_same_summary(change, is_split):
    Path("trace.json").write_bytes(change(write("trace.json", large_trace()).read_bytes()))
    assert python("-c", ANALYSE, "trace.json").stdout == f"{is_split:d}\n"
