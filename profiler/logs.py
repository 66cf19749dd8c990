"""The `profiler` logger. It prints to standard error unless the program has set up logging itself."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers):
            return
        try:
            # One write, so that the lines of several ranks do not interleave.
            sys.stderr.write(f"[profiler] {record.getMessage()}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


log = logging.getLogger("profiler")
log.addHandler(_FallbackHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
