"""A model of the job's step across all ranks, built from their summaries or their monitor records.

It says who waits for whom, which work sets the length of the step, and how long the step would take after a change.
Nothing here opens a trace.
"""
