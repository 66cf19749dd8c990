"""Compare whole jobs, for `profiler compare --command`. Nothing in this package may import torch.

`compare` runs `rounds` until it has a verdict. A round has one `launch` of each command, and the launches take short
turns. `user_files` puts back what the jobs have written. The parts that run inside a job are `turn_taker` and
`file_writes`, in `profiler.integrations`.
"""
