"""The one sampler of the job's stacks, for captures and for the monitor."""
