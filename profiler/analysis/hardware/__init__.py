"""What a device can do, and what an operator asks of it."""
