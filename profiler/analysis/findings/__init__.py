"""What is slow, and what to change. `engine` runs the detectors, and each family of findings has a file of its own."""
