"""Everything that runs inside the job."""
