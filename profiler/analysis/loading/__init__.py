"""From a path to summaries: find the traces, reuse stored summaries, and read the rest in parallel."""
