"""Everything that runs inside the job."""

from profiler.capture.old_paths import register_old_paths

register_old_paths()
