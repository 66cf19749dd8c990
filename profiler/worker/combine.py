"""Write a capture's summary and report from its ranks' summaries."""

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
    """The last rank to finish does it. So does the lowest so far, in case the last never comes."""
    meta = f"{folder}/{META_FOLDER}"
    names = _summary_names(meta)
    is_complete = len(names) >= len(parse_ranks(manifest.selected_ranks))
    if not names or not (is_complete or rank_in_name(names[0]) == manifest.rank):
        return
    while True:
        ranks = [rank for name in names if (rank := read_stored_summary(f"{meta}/{name}"))]
        summary = Summary(captures=[combine_ranks(os.path.basename(folder), ranks)])
        file_systems.write_bytes(f"{meta}/{CAPTURE_SUMMARY}", msgspec.json.encode(summary))
        file_systems.write_bytes(f"{meta}/{CAPTURE_REPORT}", html.render(summary).encode())
        # A rank that finished meanwhile may have written a fuller view, which we have just replaced.
        before, names = names, _summary_names(meta)
        if len(names) <= len(before):
            return


def _summary_names(meta: str) -> list[str]:
    return [name for name in file_systems.list_names(meta) if name.endswith(RANK_SUMMARY_SUFFIX)]
