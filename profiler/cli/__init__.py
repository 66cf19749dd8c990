"""The `profiler` command, with one file for each subcommand.

Each such file has a function `command`, whose parameters are the options and whose docstring is shown by `--help`.
`profiler --help` imports all of these files, on any operating system. So whatever is slow to import, or needs Linux,
is imported inside the function that uses it.
"""
