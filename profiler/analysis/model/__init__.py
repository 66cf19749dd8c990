"""What the ranks' summaries show together. Nothing here opens a trace."""
