"""Latency, memory and comparisons, on one measuring core."""

from profiler.bench.comparing import compare
from profiler.bench.measuring import measure
from profiler.latency import latency_stats

__all__ = ["compare", "latency_stats", "measure"]
