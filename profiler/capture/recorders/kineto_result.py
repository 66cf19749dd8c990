"""What torch.profiler has recorded, from its stop until it has been exported and freed."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from profiler.capture.torch_compat import profile_internals as internals
from profiler.capture.torch_compat.native_result import find_native_result
from profiler.errors import ProfilerError

_PATH_TORCH_MANGLES = re.compile(r"[^ !#-\[\]-~]")


class KinetoResult:
    def __init__(self, profile: Any, may_leave_thread: bool) -> None:
        if internals.was_taken_over(profile):
            raise ProfilerError("another profiler took over the recording. Run one profiler at a time")
        self._profile = profile
        self._native = find_native_result(profile) if may_leave_thread else None
        self.can_leave_thread = self._native is not None

    def export(self, path: Path) -> bool:
        with _plain_alias(path) as alias:
            (self._native.save if self._native else self._profile.export_chrome_trace)(alias)
        return _looks_whole(path)

    def free(self) -> None:
        native, self._native = self._native, None
        if native:
            native.free()
        internals.drop_events(self._profile)


@contextlib.contextmanager
def _plain_alias(path: Path) -> Iterator[str]:
    if not _PATH_TORCH_MANGLES.search(str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "folder")
        link.symlink_to(path.parent)
        yield str(link / path.name)


def _looks_whole(path: Path) -> bool:
    """A failed export returns normally, with no file or a cut one."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 65536, 0))
            tail = file.read()
    except OSError:
        return False
    return b'"traceName"' in tail and tail.rstrip().endswith(b"}")
