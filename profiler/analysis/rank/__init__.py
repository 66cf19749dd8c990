"""What one rank's trace shows."""
