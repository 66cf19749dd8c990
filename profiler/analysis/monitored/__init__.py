"""Findings from the monitor's records, which need no trace."""
