"""What is on disk: paths, manifests, requests and status."""
