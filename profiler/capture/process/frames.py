"""Read other threads' stacks. Python's only way to do so has a private name, though it is documented."""

import sys

current_frames = sys._current_frames
