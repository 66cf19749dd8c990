"""The timeline, by pointer and by keyboard."""

import json
import re
from pathlib import Path

import pytest
from browsing import open_report, pixels, show, timeline_of
from built_traces import event, launch, many_events, step, write, write_job
from playwright.sync_api import expect

from profiler.report import html

pytestmark = pytest.mark.slow

IS_PATH = "r == 208 && g == 20 && b == 60"


def open_timeline(page, path):
    show(open_report(page, path), "Timeline")
    return timeline_of(page)


def test_zoom_pan_and_tooltip(page):
    canvas, status = open_timeline(page, write_job("job"))
    whole = status.inner_text()
    canvas.hover(position={"x": 400, "y": 24 + 18 + 9})
    expect(page.locator("#tooltip")).to_contain_text("ProfilerStep#0")
    page.mouse.wheel(0, -600)
    expect(status).not_to_have_text(whole)
    zoomed = status.inner_text()
    canvas.press("ArrowRight")
    expect(status).not_to_have_text(zoomed)
    canvas.press("0")
    expect(status).to_have_text(whole)


def test_the_path_is_on_the_late_rank_and_a_collective_leads_to_it(page):
    canvas, _ = open_timeline(page, write_job("job"))
    middle = 24 + int(canvas.get_attribute("data-height")) / 2
    first_data_wait = {y for x, y in pixels(canvas, IS_PATH) if 220 < x < 350}
    assert first_data_wait and max(first_data_wait) < middle
    show(page, "Ranks")
    page.get_by_label("Rank", exact=True).select_option("0")
    expect(page.get_by_text("Collectives of rank 0")).to_be_visible()
    page.get_by_role("table", name="collectives").get_by_role("button", name="all_reduce").first.click()
    details = page.locator("#event-details")
    expect(details).to_contain_text(re.compile(r"Rank 0.*It waited 50 ms for rank 1"))
    details.get_by_role("button", name="rank 1").click()
    expect(details).to_contain_text(re.compile(r"Rank 1.*This rank came last"))


def test_the_path_goes_to_the_stream_and_a_kernel_and_its_launcher_lead_to_each_other(page):
    events = [
        step(1, 1, 1000),
        *launch("aten::mm", 5, "gemm", 20, 960),
        event("cudaDeviceSynchronize", 30, 960, "cuda_runtime"),
    ]
    events[1]["args"]["Input Dims"] = [[2, 3], [3, 4]]
    canvas, _ = open_timeline(page, write("t.json", events))
    on_stream = 24 + int(canvas.get_attribute("data-height")) - 18
    assert {y for x, y in pixels(canvas, IS_PATH) if x == 700} == {on_stream - 1, on_stream, on_stream + 1}
    canvas.click(position={"x": 700, "y": on_stream + 9})
    details = page.locator("#event-details")
    expect(details).to_contain_text(re.compile(r"gemm.*\[2, 3\].*Launched by"))
    details.get_by_role("button", name="aten::mm").click()
    expect(details.locator("h3")).to_have_text("aten::mm")
    details.get_by_role("button", name="gemm").click()
    expect(details.locator("h3")).to_have_text("gemm")
    page.go_back()
    expect(details.locator("h3")).to_have_text("aten::mm")


def test_a_search_unfolds_its_track_and_leaves_other_labels_readable_in_the_dark(page):
    calls = [event(f"a.py({depth}): call{depth}", 2 + depth, 900 - 2 * depth, "python_function") for depth in range(4)]
    canvas, status = open_timeline(page, write("t.json", [step(1, 1, 1000), event("aten::mm", 10, 800), *calls]))
    rows = int(canvas.get_attribute("data-rows"))
    page.get_by_label("Switch between light and dark").click()
    page.get_by_label("Find events").fill("call3")
    expect(status).to_contain_text("2 events match")  # The call, and the operator that has it as its source.
    expect(canvas).to_have_attribute("data-rows", str(rows + 3))
    assert [x for x, y in pixels(canvas, "r > 170 && g > 170 && b > 170") if x > 190 and 24 + 54 < y < 24 + 72]
    for _ in range(2):
        page.get_by_role("button", name="Next").click()
    expect(page.locator("#event-details")).to_contain_text(re.compile(r"aten::mm.*Source.*a.py in call3"))


def test_the_scroll_bar_drags_and_the_keyboard_alone_folds_and_opens(page):
    threads = [
        event(f"op{tid}_{depth}", 2 + depth, 900 - 2 * depth, tid=tid) for tid in range(1, 31) for depth in range(3)
    ]
    canvas, status = open_timeline(page, write("t.json", [step(1, 1, 1000), *threads]))
    right = canvas.bounding_box()["width"] - 7
    canvas.drag_to(canvas, source_position={"x": right, "y": 60}, target_position={"x": right, "y": 160})
    expect(canvas).to_have_attribute("data-scroll", re.compile(r"^[23]\d\d$"))

    page.get_by_role("button", name="Download").focus()
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#event-details h3")).to_have_text("op1_1")
    expect(status).to_contain_text("main thread")
    rows = int(canvas.get_attribute("data-rows"))
    page.keyboard.press("Space")
    expect(canvas).to_have_attribute("data-rows", str(rows - 2))


def test_the_file_says_when_it_thins_out_events(page, monkeypatch):
    monkeypatch.setattr(html, "MAX_EVENTS", 500)
    monkeypatch.setattr(html, "MAX_EMBEDDED_TRACE_BYTES", 0)
    expect(open_timeline(page, write("t.json", many_events(2000)))[1]).to_contain_text("thinned out")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download these events").click()
    assert sum(item["ph"] == "X" for item in json.loads(Path(download.value.path()).read_text())["traceEvents"]) == 500
