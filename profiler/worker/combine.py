"""Write a capture's summary and report from its ranks' summaries.

Each rank has a worker of its own, and they share nothing but the capture's folder.
"""

import os

import msgspec

from profiler.analysis.combine import combine_ranks
from profiler.analysis.loading.stored import read_stored_summary
from profiler.analysis.summary import Summary
from profiler.common.ranks import parse_ranks
from profiler.records.manifest import Manifest
from profiler.report import html
from profiler.storage import file_systems
from profiler.storage.layout import CAPTURE_REPORT, CAPTURE_SUMMARY, META_FOLDER, RANK_SUMMARY_SUFFIX, rank_in_name


def combine_if_due(folder: str, manifest: Manifest) -> None:
    """Write both files if this rank is the last to finish, or the lowest so far, in case the last never comes."""
    meta = f"{folder}/{META_FOLDER}"
    names = _rank_summary_names(meta)
    is_last = len(names) >= len(parse_ranks(manifest.selected_ranks))
    if not names:
        return
    if not is_last and rank_in_name(names[0]) != manifest.rank:
        return
    while True:
        _write_summary_and_report(folder, names)
        # A rank that finished meanwhile may have written a fuller view, which we have just replaced.
        latest_names = _rank_summary_names(meta)
        if len(latest_names) <= len(names):
            return
        names = latest_names


def _rank_summary_names(meta: str) -> list[str]:
    return [name for name in file_systems.list_names(meta) if name.endswith(RANK_SUMMARY_SUFFIX)]


def _write_summary_and_report(folder: str, rank_summary_names: list[str]) -> None:
    meta = f"{folder}/{META_FOLDER}"
    ranks = []
    for name in rank_summary_names:
        if rank := read_stored_summary(f"{meta}/{name}"):
            ranks.append(rank)
    summary = Summary(captures=[combine_ranks(os.path.basename(folder), ranks)])
    file_systems.write_bytes(f"{meta}/{CAPTURE_SUMMARY}", msgspec.json.encode(summary))
    file_systems.write_bytes(f"{meta}/{CAPTURE_REPORT}", html.render(summary).encode())
