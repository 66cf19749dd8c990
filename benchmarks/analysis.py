"""`profiler analyse` beside torch-tb-profiler's and HolisticTraceAnalysis's loading, as whole processes."""

import sys
import tempfile
from pathlib import Path

from benchmarks.big_traces import repeat_trace
from benchmarks.scoring import exit_status, score, whole_process
from benchmarks.workload import write_trace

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
TIMES_FASTER = {"torch-tb-profiler": 15, "HolisticTraceAnalysis": 12}


def median_of(runs, *arguments):
    return sorted(whole_process(*arguments) for _ in range(runs))[runs // 2]


def ours(path, runs=5, *flags):
    return median_of(runs, "-m", "profiler", "analyse", path, *flags)


def main(folder):
    (folder / "one").mkdir()
    trace = write_trace(folder / "one" / "w.pt.trace.json", steps=10)
    size = trace.stat().st_size
    # All take turns, since the machine's speed drifts.
    rounds = [
        {"ours": ours(trace, 3), **{name: whole_process("-c", code, trace) for name, code in PEERS.items()}}
        for _ in range(3)
    ]
    seconds, peak = sorted(one["ours"] for one in rounds)[1]
    for name in PEERS:
        peer_seconds, peer_peak = sorted(one[name] for one in rounds)[1]
        score(
            f"{size / 1e6:.0f} MB: times faster than {name}",
            peer_seconds / seconds,
            f"{seconds:.2f} s against {peer_seconds:.1f} s",
            at_least=TIMES_FASTER[name],
        )
        score(
            f"{size / 1e6:.0f} MB: memory, of {name}'s",
            peak / peer_peak,
            f"{peak / 1e6:.0f} MB against {peer_peak / 1e6:.0f} MB",
            at_most=0.2,
        )

    big = repeat_trace(trace, folder / "big" / "w.pt.trace.json", 10)
    big_seconds, big_peak = ours(big, 3)
    score(
        "10 times the trace: time, of 10 times the time",
        big_seconds / seconds / 10,
        f"{big_seconds:.1f} s",
        at_most=1.1,
    )
    score(
        "10 times the trace: memory, of the file's size",
        big_peak / big.stat().st_size,
        f"{big_peak / 1e6:.0f} MB",
        at_most=0.5,
    )
    big.unlink()

    for rank in range(8):
        (folder / "big" / f"rank{rank}.pt.trace.json").hardlink_to(trace)
    (many_seconds, many_peak), (serial_seconds, _) = (
        ours(folder / "big", 3),
        ours(folder / "big", 3, "--max-process-number", "1"),
    )
    score(
        "8 ranks: the largest process's memory, of one rank's",
        many_peak / peak,
        f"{many_peak / 1e6:.0f} MB",
        at_most=1.5,
    )
    score(
        "8 ranks: times faster than one at a time",
        serial_seconds / many_seconds,
        f"{many_seconds:.1f} s against {serial_seconds:.1f} s",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    sys.exit(exit_status())
