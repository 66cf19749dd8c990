"""Makes the tables of docs/performance.md from the trials' lines: python -m benchmarks.publish [NAME ...] [--check]"""

import argparse
import importlib
import re
import sys
from pathlib import Path

import msgspec

from benchmarks import NAMES
from benchmarks.running.figures import table_of
from benchmarks.running.trials import PUBLISHED, ROOT, RUNS, read_trials, trials_of

PAGE = ROOT / "docs" / "performance.md"


def publish_latest(runs_path, published_path):
    """The trials of the commit that was measured last take the place of the published ones, or add to them."""
    committed = [trial for trial in read_trials(runs_path) if "+" not in trial.commit]
    published = read_trials(published_path)
    latest = max([*committed, *published], key=lambda trial: trial.date, default=None)
    if latest:
        trials = trials_of(latest.commit, latest.machine, published_path, runs_path)
        published_path.parent.mkdir(exist_ok=True)
        published_path.write_bytes(msgspec.json.Encoder().encode_lines(trials))


def section_of(benchmark, trials):
    if not trials:
        return "This benchmark has no published trials."
    count = "One trial" if len(trials) == 1 else f"{len(trials):,} trials"
    return f"{table_of(benchmark, trials)}\n\n{count} of commit {trials[0].commit}, on {trials[0].machine}."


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
    page = PAGE.read_text()
    changed = []
    for name in options.names or NAMES:
        runs_path = options.runs / f"{name}.jsonl"
        published_path = PUBLISHED / f"{name}.jsonl"
        if not options.check:
            publish_latest(runs_path, published_path)
            if any("+" in trial.commit for trial in read_trials(runs_path)[-1:]):
                print(
                    f"The last run of {name} is left out, since its code was not committed. Commit, and run it again."
                )
        section = section_of(importlib.import_module(f"benchmarks.{name}"), read_trials(published_path))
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
