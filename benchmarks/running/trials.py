"""One line of JSON for each trial. Lines of the same code and machine add up."""

import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import msgspec

ROOT = Path(__file__).parents[2]
RUNS = ROOT / "benchmarks" / "runs"
"""Every trial that this checkout has run. Git ignores it."""
PUBLISHED = ROOT / "benchmarks" / "published"
"""The trials behind docs/performance.md."""
_MEASURED_CODE = ["profiler", "benchmarks", ":!benchmarks/published"]


class Trial(msgspec.Struct, frozen=True, omit_defaults=True):
    commit: str
    machine: str
    date: str
    kind: str
    seed: int
    seconds: float
    values: dict[str, bool | int | float | str]
    miss: str = ""


def current_commit():
    """The last commit that changed the product or the benchmarks, with a digest of any changes since."""

    def git(*arguments):
        return subprocess.run(["git", *arguments, "--", *_MEASURED_CODE], cwd=ROOT, capture_output=True).stdout

    commit = git("log", "-1", "--format=%H").decode()[:7] or "unknown"
    changes = git("diff", "HEAD")
    for name in git("ls-files", "--others", "--exclude-standard", "-z").split(b"\0")[:-1]:
        changes += (ROOT / os.fsdecode(name)).read_bytes()
    return f"{commit}+{hashlib.sha256(changes).hexdigest()[:6]}" if changes else commit


def current_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    versions = f"Python {platform.python_version()} and torch {importlib.metadata.version('torch')}"
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, with {versions}"


def read_trials(path):
    trials = []
    lines = path.read_text("utf-8-sig", errors="replace").split("\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            trials.append(msgspec.json.decode(line, type=Trial))
        except ValueError as error:
            print(f"Line {number} of {path} is left out, since it is not a whole trial: {error}", file=sys.stderr)
    return trials


def append_trial(path, trial):
    path.parent.mkdir(parents=True, exist_ok=True)
    # A full disk can leave half a line, which must not spoil the next.
    is_cut = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("ab") as file:
        file.write((b"\n" if is_cut else b"") + msgspec.json.encode(trial) + b"\n")


def distinct(trials):
    """A published trial is also among those of the checkout that ran it, and must count once."""
    return list({msgspec.json.encode(trial): trial for trial in trials}.values())
