"""Each collector observes one thing in the job that torch's trace leaves out."""
