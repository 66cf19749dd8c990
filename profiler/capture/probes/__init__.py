"""One wrapper for each place in torch that we observe. Captures, the monitor and `profiler run` subscribe to it."""
