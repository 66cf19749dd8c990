"""Makes the tables of docs/performance.md from the trials' lines: python -m benchmarks.publish [NAME ...] [--check]"""

import argparse
import importlib
import re
import sys
from collections import Counter
from pathlib import Path

import msgspec

from benchmarks import NAMES
from benchmarks.running.figures import table_of
from benchmarks.running.trials import PUBLISHED, ROOT, RUNS, distinct, read_trials
from profiler.common.units import counted

PAGE = ROOT / "docs" / "performance.md"


def publish_latest(runs_path, published_path, kinds):
    """For each kind, the trials of the commit that was measured last. A short run leaves those of other kinds."""
    published = read_trials(published_path)
    committed = [trial for trial in read_trials(runs_path) if "+" not in trial.commit]
    known = distinct([*published, *committed])
    chosen = []
    for kind in kinds:
        own = [trial for trial in known if trial.kind == kind]
        measured = [trial for trial in own if not trial.values.get("broke")]
        if latest := max(measured, key=lambda trial: trial.date, default=None):
            chosen += [trial for trial in own if (trial.commit, trial.machine) == (latest.commit, latest.machine)]
    chosen.sort(key=lambda trial: trial.date)
    if chosen != published:
        published_path.parent.mkdir(exist_ok=True)
        published_path.write_bytes(msgspec.json.Encoder().encode_lines(chosen))


def section_of(benchmark, trials):
    if not trials:
        return "This benchmark has no published trials."
    counts = Counter((trial.commit, trial.machine) for trial in trials)
    sources = [
        f"{counted(count, 'trial')} of commit {commit}, on {machine}." for (commit, machine), count in counts.items()
    ]
    if missing := len(benchmark.KINDS.keys() - {trial.kind for trial in trials}):
        sources.append(f"They leave out {missing} of the {len(benchmark.KINDS)} kinds of trial.")
    return f"{table_of(benchmark, trials)}\n\n{' '.join(sources)}"


def with_section(page, name, section):
    marks = re.search(rf"<!-- The table of {name} begins -->\n(.*?)<!-- The table ends -->", page, re.DOTALL)
    if not marks:
        sys.exit(f"{PAGE} has no place for the table of {name}. Give it the two comments that the others have.")
    return f"{page[: marks.start(1)]}\n{section}\n\n{page[marks.end(1) :]}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__.partition(":")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="all by default")
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a table is out of date")
    parser.add_argument("--runs", type=Path, default=RUNS, help="the folder of the trials' lines")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"There is no benchmark named {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    if options.runs != RUNS and not options.runs.is_dir():
        parser.error(f"{options.runs} is no folder. Give the one that --runs named when the benchmarks ran.")
    page = PAGE.read_text()
    changed = []
    for name in options.names or NAMES:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        runs_path = options.runs / f"{name}.jsonl"
        published_path = PUBLISHED / f"{name}.jsonl"
        if not options.check:
            publish_latest(runs_path, published_path, benchmark.KINDS)
            if any("+" in trial.commit for trial in read_trials(runs_path)[-1:]):
                print(
                    f"The last run of {name} is left out, since its code was not committed. Commit, and run it again."
                )
        section = section_of(benchmark, read_trials(published_path))
        updated = with_section(page, name, section)
        if updated != page:
            changed.append(name)
        page = updated
    if options.check and changed:
        sys.exit(f"These tables differ from their trials: {', '.join(changed)}. Run `make bench-tables`.")
    if not options.check:
        PAGE.write_text(page)
        print(f"Tables that have changed: {', '.join(changed) or 'none'}.")


if __name__ == "__main__":
    main()
