"""Reading, repairing and writing Chrome traces."""
