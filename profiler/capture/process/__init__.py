"""Every change to the process: exit, fork, signals and the interpreter's hooks. docs/safety.md lists them."""
