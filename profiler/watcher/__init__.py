"""The process beside a job, without torch. It reads the job's journal and /proc, and judges what it finds."""
