"""Looking at the job's threads, for captures and for the monitor."""
