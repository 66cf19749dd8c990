"""Everything that runs inside the job."""

from profiler.capture.old_paths import register_old_paths
from profiler.errors import require_linux

require_linux()
register_old_paths()
