"""A server's latency, as `status` and `analyse` print it."""

from rich.console import Console

from profiler.analysis.summary import Finding, RequestLatency
from profiler.report.console import say


def render_requests(requests: RequestLatency | None, verdict: str, findings: list[Finding], console: Console) -> None:
    """Print the percentiles and the slow requests, unless the verdict or the findings above have them."""
    if requests is None:
        return
    if verdict != requests.message:
        say(console, requests.message)
    if requests.slow and not any(finding.id == "slow_requests" for finding in findings):
        say(console, requests.slow.message)
