"""Everything that runs inside the job."""

from profiler.common.errors import require_linux

require_linux()
