"""`profiler attach`: the lines of a job that is already running, read from outside.

`sampling` follows the processes, and `thread_states` says what their threads are doing. `thread_times` joins the two.
`roles` names the processes, `ranks` compares the ranks, `teams` says whose lines matter, and `holders` who holds up
their waits. `answer` makes the result that `terminal` prints.
"""
