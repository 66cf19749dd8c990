"""Speed and memory targets, each as a ratio to a peer in the same run."""
