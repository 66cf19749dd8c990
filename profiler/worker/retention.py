"""`keep_last`: delete this rank's files from this job's older captures, and nothing else."""

import contextlib
import os
import re

from profiler.store import places
from profiler.store.layout import CAPTURE_REPORT, CAPTURE_SUMMARY, MANIFEST_SUFFIX, META_FOLDER, RankFiles
from profiler.store.manifest import Manifest


def retire_old_captures(folder: str, files: RankFiles, manifest: Manifest) -> None:
    """`folder` is the newest capture's final place."""
    if manifest.keep_last is None:
        return
    root = os.path.dirname(folder)
    ours = re.compile(re.escape(manifest.run) + r"_step\d+")
    names = [name for name in places.list_names(root) if ours.fullmatch(name) and name <= manifest.capture]
    # A capture that is not published yet is not a candidate: its raw export is all there is of it.
    published = [f"{root}/{name}" for name in names if files.trace.name in places.list_names(f"{root}/{name}")]
    for old in published[: -manifest.keep_last]:
        meta = f"{old}/{META_FOLDER}"
        places.remove(f"{old}/{files.trace.name}")
        for path in (files.raw, files.cut_raw, files.summary, files.manifest):
            places.remove(f"{meta}/{path.name}")
        if not any(name.endswith(MANIFEST_SUFFIX) for name in places.list_names(meta)):
            places.remove(f"{meta}/{CAPTURE_SUMMARY}")
            places.remove(f"{meta}/{CAPTURE_REPORT}")
            with contextlib.suppress(OSError):  # They stay if the user put something there.
                os.rmdir(meta)
                os.rmdir(old)
