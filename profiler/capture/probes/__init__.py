"""Our wrappers around torch's functions, one for each. Captures, the monitor and `profiler run` give them observers."""
