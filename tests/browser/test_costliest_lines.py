"""The costliest lines of a capture and of a run, on the page."""

import base64
import gzip
import re
from pathlib import Path

import pytest
from browsing import is_open, show
from built_traces import write_job
from playwright.sync_api import expect

from benchmarks.simulated_records import write_job as write_records
from profiler import analyse
from profiler.analysis.lines import FunctionShare, HeldUpBy, LibraryPart, Line
from profiler.common.stacks import Location
from profiler.report import html

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=window.hacked=1>"
PRIVATE = Location("/home/private/train.py", 7, "main")
LINES = [
    Line(
        where="train.py:7 in main",
        location=PRIVATE,
        share=0.6,
        python=0.15,
        waiting=0.45,
        waits_for="queue",
        held_up_by=HeldUpBy("the process rollout", f"env.py:3 in {HOSTILE}", PRIVATE),
    ),
    Line(
        where=f"train.py:9 in {HOSTILE}",
        location=PRIVATE,
        share=0.3,
        operators=0.2,
        kernel=0.1,
        parts=[LibraryPart("lightning: the backward pass", PRIVATE, 0.25)],
    ),
    *(Line(where=f"train.py:{20 + number} in main", location=PRIVATE, share=0.02) for number in range(5)),
]
FUNCTIONS = [FunctionShare("collect", PRIVATE, 0.6), FunctionShare("reward", PRIVATE, 0.2, called_by="collect")]


def open_with_lines(page, samples, has_findings=True):
    write_job("job")
    write_records(Path("job"), 8, 1)
    summary = analyse("job")
    for answer in (*summary.captures, *summary.runs):
        assert answer.findings
        answer.findings = answer.findings * 4 if has_findings else []
        answer.lines = LINES
        answer.functions = FUNCTIONS
        answer.samples = samples
    Path("report.html").write_text(html.render(summary))
    page.goto(Path("report.html").absolute().as_uri())
    is_open(page, "Overview")
    return summary


@pytest.mark.parametrize("has_findings", [True, False])
def test_the_lines_are_on_the_first_screen(page, has_findings):
    open_with_lines(page, 2000, has_findings)
    for tab in ("Overview", "Monitor"):
        show(page, tab)
        first, second = page.locator("#lines .costliest > li").all()[:2]
        expect(second).to_be_in_viewport(ratio=1)
        expect(first).to_contain_text("Waiting for a queue 45% · Python 15%")
        expect(first).to_contain_text(f"It is held up by the process rollout, at env.py:3 in {HOSTILE}.")
        expect(second).to_contain_text(re.compile("Operators 20% · OS kernel 10%.*25% lightning: the backward pass"))
        whole = first.locator(".stack").bounding_box()["width"]
        assert first.locator(".stack .waiting").bounding_box()["width"] == pytest.approx(0.75 * whole, abs=1)
        assert second.locator(".stack").bounding_box()["width"] == pytest.approx(0.5 * whole, abs=1)
        expect(page.locator("#lines .functions .functions")).to_have_text("20% reward")
        expect(page.locator(".few-samples")).to_have_count(0)
    assert page.locator("img").count() == 0 and page.evaluate("window.hacked") is None


def test_few_samples_are_remarked_on_and_full_paths_stay_out(page):
    summary = open_with_lines(page, 25)
    expect(page.locator(".few-samples")).to_have_text(
        "These rest on only 25 samples, so a share may be off by 20 points."
    )
    expect(page.get_by_text("train.py:24 in main")).to_be_hidden()
    page.get_by_text("2 more lines").click()
    expect(page.get_by_text("train.py:24 in main")).to_be_visible()

    report = Path("report.html").read_text()
    data = gzip.decompress(base64.b64decode(re.search(r'id="summary">([^<]*)<', report)[1])).decode()
    assert "train.py:7 in main" in data and "/home/private" not in data + report
    cell = html.render_for_notebook(summary.captures[0])
    assert "train.py:7 in main" in cell and "only 25 samples" in cell and "<img" not in cell
