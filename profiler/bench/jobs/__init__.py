"""Compare whole jobs, for `profiler compare --command`."""
