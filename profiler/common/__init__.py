"""What every process may use: errors, logs, ranks, units, statistics, stacks and the host."""
