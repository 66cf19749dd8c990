"""From event tables to summaries and findings."""
