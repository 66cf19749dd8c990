"""Where files are kept, and how they are found, read and written."""
