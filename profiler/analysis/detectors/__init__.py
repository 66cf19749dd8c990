"""What is worth telling the user, and what to do about it."""
