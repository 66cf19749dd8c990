"""Combine ranks' summaries into the view across ranks. It never needs the traces."""

import contextlib
from collections.abc import Iterable

from profiler.analysis.across_ranks.matching import relate_ranks
from profiler.analysis.findings.rules import rank_findings
from profiler.analysis.findings.straggler import find_stragglers
from profiler.analysis.summary import CaptureSummary, RankSummary, Unreadable
from profiler.analysis.wording import ranks_label
from profiler.ranks import parse_ranks


def combine_ranks(name: str, ranks: list[RankSummary], unreadable: Iterable[Unreadable] = ()) -> CaptureSummary:
    ranks, unreadable = sorted(ranks, key=lambda rank: rank.number), list(unreadable)
    relate_ranks(ranks)
    findings = sorted(find_stragglers(ranks) + rank_findings(ranks), key=lambda finding: -finding.share)
    missing = sorted(_expected(ranks) - {rank.number for rank in ranks} - {bad.rank for bad in unreadable})
    warnings = [f"{ranks_label(missing)}: no trace. A missing rank may be the slow one."] if missing else []
    warnings += [
        f"{'A trace' if bad.rank is None else f'Rank {bad.rank}'} is unreadable. {bad.error}" for bad in unreadable
    ]
    for rank in ranks:
        warnings += [f"Rank {rank.number}: {text}" for text in rank.warnings]
    for reason in dict.fromkeys(rank.partial for rank in ranks if rank.partial):
        warnings.append(
            f"{ranks_label([rank.number for rank in ranks if rank.partial == reason])}: the capture is partial, "
            f"since {reason}."
        )
    return CaptureSummary(name, ranks, findings, missing, unreadable, warnings)


def _expected(ranks: list[RankSummary]) -> set[int]:
    if not ranks:
        return set()
    if ranks[0].selected_ranks:
        with contextlib.suppress(ValueError):
            return set(parse_ranks(ranks[0].selected_ranks)) - {-1}
    return set(range(ranks[0].world_size or 0))
