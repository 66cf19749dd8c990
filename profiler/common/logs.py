"""The `profiler` logger. It prints to standard error unless the program has set up logging itself."""

import logging
import shlex
import sys

from profiler.common.urls import is_url


class _FallbackHandler(logging.Handler):
    """Prints a record to standard error, if no handler of the program's will get it."""

    def emit(self, record: logging.LogRecord) -> None:
        has_other_handler = len(log.handlers) > 1
        reaches_root_handler = log.propagate and logging.getLogger().handlers
        if has_other_handler or reaches_root_handler:
            return
        try:
            # The line is written in one call, so that the lines of several ranks do not interleave.
            sys.stderr.write(f"[profiler] {record.getMessage()}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


log = logging.getLogger("profiler")
log.addHandler(_FallbackHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def keep_out_of_the_scripts_log() -> None:
    """Send our lines only to standard error, so that under `profiler run` the script's logs are as without us."""
    log.propagate = False
    if "profiler" not in sys.modules:
        # The script has a module of that name, whose logger has that name too. It must get a logger of its own.
        logging.Logger.manager.loggerDict.pop(log.name, None)


def log_closing_message(headline: str, save_path: str) -> None:
    """Log the job's one closing message: the headline, and the commands that analyse and show its output."""
    folder = shlex.quote(save_path)
    view_command = f"profiler report {folder} -o report.html" if is_url(save_path) else f"tensorboard --logdir {folder}"
    log.info("%s\n  Why is it slow?  profiler analyse %s\n  View it:         %s", headline, folder, view_command)
