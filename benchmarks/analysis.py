"""`profiler analyse` beside torch-tb-profiler's and HolisticTraceAnalysis's loading, as whole processes."""

from benchmarks.big_traces import repeat_trace
from benchmarks.running.figures import Median
from benchmarks.timing import whole_process
from benchmarks.workload import write_trace

MINUTES = 6
KINDS = {"against the peers": 3, "larger inputs": 1}
FIGURES = [
    Median("seconds", "`profiler analyse` of 100 MB", unit=" s"),
    Median("megabytes", "Its peak memory", unit=" MB"),
    Median("speed torch-tb-profiler", "Times as fast as torch-tb-profiler 0.4.3", at_least=15),
    Median("speed HolisticTraceAnalysis", "Times as fast as HolisticTraceAnalysis 0.5.0", at_least=12),
    Median("memory torch-tb-profiler", "Memory, of torch-tb-profiler's", at_most=0.2),
    Median("memory HolisticTraceAnalysis", "Memory, of HolisticTraceAnalysis's", at_most=0.2),
    Median("large time", "Ten times the trace: time, of ten times the time", at_most=1.1),
    Median("large memory", "Ten times the trace: memory, of the file's size", at_most=0.5),
    Median("ranks memory", "Eight ranks: the largest process's memory, of one rank's", at_most=1.5),
    Median("ranks speed", "Eight ranks: times as fast as one at a time"),
]
# What each does before it can show anything. torch-tb-profiler's is the body of its loader process.
PEERS = {
    "torch-tb-profiler": """
import sys, tempfile
from torch_tb_profiler.profiler.data import RunProfileData
from torch_tb_profiler.profiler.run_generator import RunGenerator
data = RunProfileData.parse("w", 0, sys.argv[1], tempfile.gettempdir())
RunGenerator("w", 0, data).generate_run_profile()
""",
    "HolisticTraceAnalysis": """
import os, sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=os.path.dirname(sys.argv[1]))
""",
}


def ours(path, *flags, runs=1):
    """The median run's seconds and peak bytes."""
    return sorted(whole_process("-m", "profiler", "analyse", path, *flags) for _ in range(runs))[runs // 2]


def against_the_peers(trace, seconds, peak):
    values = {"seconds": seconds, "megabytes": peak / 1e6}
    for name, code in PEERS.items():
        peer_seconds, peer_peak = whole_process("-c", code, trace)
        values[f"speed {name}"] = peer_seconds / seconds
        values[f"memory {name}"] = peak / peer_peak
    return values


def larger_inputs(trace, seconds, peak, folder):
    large = repeat_trace(trace, folder / "w.pt.trace.json", 10)
    large_seconds, large_peak = ours(large)
    values = {"large time": large_seconds / seconds / 10, "large memory": large_peak / large.stat().st_size}
    large.unlink()
    for rank in range(8):
        (folder / f"rank{rank}.pt.trace.json").hardlink_to(trace)
    many_seconds, many_peak = ours(folder)
    serial_seconds, _ = ours(folder, "--max-process-number", "1")
    return values | {"ranks memory": many_peak / peak, "ranks speed": serial_seconds / many_seconds}


def trial(kind, _seed, folder):
    (folder / "one").mkdir()
    trace = write_trace(folder / "one" / "w.pt.trace.json", steps=10)
    seconds, peak = ours(trace, runs=3)
    if kind == "against the peers":
        return against_the_peers(trace, seconds, peak)
    return larger_inputs(trace, seconds, peak, folder / "large")
