"""Recordings of real jobs, for judgements that a busy machine would skew: python tests/recordings.py [NAME ...]

That command runs the jobs again, and replaces their folders in tests/recorded. Use it on an idle machine, when a job or
what the profiler records has changed. No recording holds the host's name or its paths.
"""

import gzip
import json
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from support import JOBS, ROOT, job, prepare_environment, python

from profiler.cli.doctor import Examination

RECORDED = ROOT / "tests" / "recorded"
_KEPT = ("*.json", "*.json.gz", "*.journal")
# Summaries are made again from the traces, and a control folder is of no use once its job has ended.
_LEFT_OUT = re.compile(r"summary\.json$|(^|/)control/")
_ONLY_JUDGED_LIVE = ("coroutines", "deep and wide")


def without_this_machine(data, folder, keeps_length=False, is_prose=False):
    """`folder` is the one in which the job ran. A journal points into itself, so its texts must keep their lengths."""
    places = {
        sys.base_prefix: "/python",
        sys.prefix: "/env",
        os.path.expanduser("~"): "/home",
        tempfile.gettempdir(): "/tmp",
        str(ROOT): "/project",
        str(ROOT / "profiler"): "/env/site-packages/profiler",
        str(folder.parent): "/tmp",
        str(folder): ".",
    }
    for entry in sys.path:
        if os.path.isabs(entry) and not entry.startswith(tuple(place for place in places if place != "/")):
            places[entry] = "/env/site-packages"
    stand_ins = {os.fsencode(place): stand_in.encode() for place, stand_in in places.items() if place != "/"}

    def fitted(stand_in, found):
        # More slashes at its end leave it the same path.
        return stand_in.ljust(len(found[0]), b"/")[: len(found[0])] if keeps_length else stand_in

    longest_first = b"|".join(map(re.escape, sorted(stand_ins, key=len, reverse=True)))
    # In a journal, any byte may stand next to a path.
    pattern = longest_first if keeps_length else rb"(?<![\w.-])(%s)(?![\w.-])" % longest_first
    data = re.sub(pattern, lambda found: fitted(stand_ins[found[0]], found), data)
    data = re.sub(rb"GPU-[0-9a-f-]{36}", b"GPU-00000000-0000-0000-0000-000000000000", data)
    for host in (socket.gethostname(), socket.gethostname().partition(".")[0]):
        name = re.escape(host.encode())
        data = re.sub(rb'("host\w*": ?")(%s)"' % name, lambda found: found[1] + b"h" * len(found[2]) + b'"', data)
        # A host can have a name such as `cuda`, which stands in a trace for other reasons too.
        if is_prose or not host.isalpha():
            data = re.sub(rb"(?<![A-Za-z0-9])%s(?![A-Za-z0-9])" % name, lambda found: b"h" * len(found[0]), data)
    return data


def keep(folder, target):
    """Copies the traces, manifests, monitor records and journals of the job that ran in `folder`."""
    shutil.rmtree(target, ignore_errors=True)
    for path in sorted({path for pattern in _KEPT for path in folder.rglob(pattern)}):
        name = str(path.relative_to(folder))
        if _LEFT_OUT.search(name):
            continue
        is_packed = path.suffix == ".gz"
        try:
            data = gzip.decompress(path.read_bytes()) if is_packed else path.read_bytes()
        except (EOFError, OSError):
            continue  # Its job was ended while it was written.
        data = without_this_machine(data, folder, keeps_length=path.suffix == ".journal")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(gzip.compress(data, mtime=0) if is_packed else data)


def copy_of(name, tmp_path_factory):
    """Analysis may store its summaries beside the traces."""
    return Path(shutil.copytree(RECORDED / name, tmp_path_factory.mktemp("recorded") / name))


def write_marks(script):
    """A test names a line by its comment `# marks: NAME`. A recording keeps the numbers that those had."""
    numbered = enumerate(script.read_text().splitlines(), 1)
    marks = {text.rpartition("# marks: ")[2]: f"{script.name}:{at}" for at, text in numbered if "# marks: " in text}
    Path("marks.json").write_text(json.dumps(marks))


def places_job(name):
    write_marks(JOBS / "places" / f"{name}.py")
    job(f"places/{name}")


class RecordingDoctor(Examination):
    def _run(self, name, folder):
        measured = super()._run(name, str(Path(name).absolute()))
        Path(f"{name}.json").write_text(json.dumps(measured))
        if os.path.isdir(name):
            shutil.copytree(name, folder)
        return measured


class RecordedDoctor(Examination):
    """It judges the recording that is the working folder."""

    def _run(self, name, folder):
        if os.path.isdir(name):
            shutil.copytree(name, folder)
        return json.loads(Path(f"{name}.json").read_text())


JOBS_BY_NAME = {
    "faults_of_one_rank": lambda: job("findings/faults_of_one_rank"),
    "faults_across_ranks": lambda: job("findings/faults_across_ranks", ranks=2),
    "subgroups_and_pipelines": lambda: job("findings/subgroups_and_pipelines", ranks=4),
    "one_rank": lambda: places_job("one_rank"),
    "loaders": lambda: places_job("loaders"),
    "slow_trainer": lambda: python(ROOT / "examples" / "slow_trainer.py", env={"HF_HUB_OFFLINE": "1"}),
    "training-cpu": lambda: job("gpu/training", "cpu", "faults"),
    "pad_to_longest-cpu": lambda: job("gpu/wasteful_kernels", "cpu", "pad_to_longest"),
    "doctor-cpu": lambda: list(RecordingDoctor("cpu", "checked").checks()),
}


def run_live(name, folder):
    """Runs that job in the folder, and returns the folder."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        JOBS_BY_NAME[name]()
    finally:
        os.chdir(before)
    return folder


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(JOBS_BY_NAME):
        sys.exit(f"There is no recording named {', '.join(unknown)}. Choose from {', '.join(JOBS_BY_NAME)}.")
    prepare_environment()
    for chosen in sys.argv[1:] or JOBS_BY_NAME:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            keep(run_live(chosen, Path(scratch)), RECORDED / chosen)
        for name in _ONLY_JUDGED_LIVE:
            shutil.rmtree(RECORDED / chosen / name, ignore_errors=True)
        print(f"{chosen} is recorded.")
