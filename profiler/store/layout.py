"""Where each file goes below save_path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

# Other viewers read every .json and .gz file of a capture folder as a trace, so the rest goes one level down.
META_FOLDER = "meta"
MONITOR_FOLDER = "monitor"
CAPTURE_NAME = "{run}_step{step:08d}"
RANK_NAME = "rank{rank:05d}"
TRACE_SUFFIX = ".pt.trace.json.gz"
RAW_SUFFIX = ".raw.json"
MANIFEST_SUFFIX = ".manifest.json"
RANK_SUMMARY_SUFFIX = ".summary.json"
MONITOR_SUFFIX = ".monitor.json"
JOURNAL_SUFFIX = ".journal"
STUCK_SUFFIX = ".stuck.txt"
CAPTURE_SUMMARY = "summary.json"
CAPTURE_REPORT = "report.html"


def is_capture_name(name: str) -> bool:
    return re.fullmatch(r"\d{8}-\d{6}-\w+_step\d{8,}", name) is not None


def rank_in_name(path: str) -> int | None:
    found = re.search(r"(?<![a-z])rank[-_]?(\d{1,7})(?![\da-z])", os.path.basename(path))
    return int(found[1]) if found else None


def worker_in_name(path: str) -> str | None:
    """Torch's TensorBoard handler names a file by its worker and the time."""
    found = re.match(r"(.+)\.\d+\.pt\.trace\.json", os.path.basename(path))
    return found[1] if found else None


def monitor_folder(root: Path, run: str, rank: int) -> Path:
    """One folder for each rank, which TensorBoard shows as a run."""
    return root / MONITOR_FOLDER / run / RANK_NAME.format(rank=rank)


@dataclass(frozen=True)
class RankFiles:
    """One rank's files in one capture folder."""

    folder: Path
    rank: int

    @property
    def stem(self) -> str:
        return RANK_NAME.format(rank=self.rank)

    @property
    def meta(self) -> Path:
        return self.folder / META_FOLDER

    @property
    def trace(self) -> Path:
        return self.folder / (self.stem + TRACE_SUFFIX)

    @property
    def raw(self) -> Path:
        return self.meta / (self.stem + RAW_SUFFIX)

    @property
    def cut_raw(self) -> Path:
        """What torch leaves when an export is interrupted."""
        return self.meta / (self.stem + RAW_SUFFIX + ".tmp")

    @property
    def manifest(self) -> Path:
        return self.meta / (self.stem + MANIFEST_SUFFIX)

    @property
    def summary(self) -> Path:
        return self.meta / (self.stem + RANK_SUMMARY_SUFFIX)

    def find_raw(self) -> Path | None:
        """The raw export, whole or cut, if there is anything in it."""
        return next((path for path in (self.raw, self.cut_raw) if path.is_file() and path.stat().st_size), None)

    @classmethod
    def of_manifest(cls, manifest: Path) -> "RankFiles":
        return cls(manifest.parent.parent, rank_in_name(manifest.name) or 0)
