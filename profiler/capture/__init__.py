"""Everything that runs inside the user's job. Begin with `profiler.py`, and go on to `session.py`."""

from profiler.common.errors import require_linux

require_linux()
