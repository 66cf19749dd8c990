"""Prints one word to show that it ran."""

print("ran")
