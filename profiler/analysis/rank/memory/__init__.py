"""What takes a rank's memory."""
