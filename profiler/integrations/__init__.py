"""Ways to profile a job without writing a `Profiler` into its loop.

`lightning` and `transformers` hold the callbacks for those trainers. `launcher` is `profiler run`, which leaves the
script unchanged. `turn_taker` and `file_writes` are the parts of `profiler compare --command` that run inside a job.
"""
