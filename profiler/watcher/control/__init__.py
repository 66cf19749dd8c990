"""Captures on request: requests, the plans that ranks agree on, and each rank's status."""
