"""The `profiler` command: one file for each subcommand."""
