"""What the processes tell each other and store: the journal, manifests, monitor records and control files."""
