"""Chrome traces, as torch.profiler writes them: reading, repairing and writing."""
