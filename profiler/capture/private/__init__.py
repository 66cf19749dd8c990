"""All that uses torch's private calls, ctypes, signals or fork."""
