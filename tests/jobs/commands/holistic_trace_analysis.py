"""Loads a folder with Holistic Trace Analysis, and prints which ranks have over 1000 events."""

import sys

from hta.trace_analysis import TraceAnalysis

loaded = TraceAnalysis(trace_dir=sys.argv[1]).t
print({rank: len(events) > 1000 for rank, events in sorted(loaded.traces.items())})
