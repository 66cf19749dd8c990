"""The `profiler` logger. It prints to standard error unless the program has set up logging itself."""

import logging
import shlex
import sys

from profiler.common.urls import is_url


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


def keep_out_of_the_scripts_log() -> None:
    """Under `profiler run`, the script's log files are as they would be without us. Our lines go to standard error."""
    log.propagate = False
    if "profiler" not in sys.modules:  # The script has a module of that name, whose logger has that name too.
        logging.Logger.manager.loggerDict.pop(log.name, None)


def say_what_to_run(news: str, save_path: str) -> None:
    """The job's one closing message."""
    folder = shlex.quote(save_path)
    view = f"profiler report {folder} -o report.html" if is_url(save_path) else f"tensorboard --logdir {folder}"
    log.info("%s\n  Why is it slow?  profiler analyse %s\n  View it:         %s", news, folder, view)
