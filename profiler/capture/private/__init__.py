"""The code that uses private calls of torch or Python, ctypes, signals or fork. Each function says why it has to."""
