"""Every link leads to the event that it is about, and one name means one figure."""

import re
import time

import pytest
import torch
from browsing import choose, is_open, open_report, show, timeline_of
from built_traces import event, launch, many_events, step, write, write_job
from playwright.sync_api import expect

import profiler
from profiler import analyse
from profiler.report import html

pytestmark = pytest.mark.slow

H100 = [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132, "computeMajor": 9, "computeMinor": 0}]


def matmul(ts, size, kernel, length):
    events = launch("aten::mm", ts, kernel, ts + 10, length)
    events[0]["args"] = {"Input Dims": [[size, size], [size, size]], "Input type": ["c10::BFloat16"] * 2}
    return events


def test_a_finding_leads_to_its_event_and_not_to_the_first_of_that_name(page):
    frees = [event("cudaFree", at, length, "cuda_runtime") for at, length in ((100, 8), (1000, 70_000), (72_000, 9))]
    kernels = [one for at in (10, 80_000) for one in launch("aten::mm", at, "gemm", at + 10, 50)]
    open_report(page, write("t.json", [step(1, 1, 81_000), *frees, *kernels]))
    page.locator(".finding", has_text="cudaFree").get_by_text("See the evidence").click()
    expect(page.locator("#event-details")).to_contain_text(re.compile("^cudaFree.*Time70 ms"))


def test_small_operators_are_shown_among_their_neighbours(page):
    open_report(page, write("t.json", many_events(2000))).get_by_text("See the evidence").first.click()
    expect(page.locator("#event-details h3")).to_have_text("aten::add")
    expect(timeline_of(page)[1]).to_contain_text("Showing 2 ms")


def test_a_row_leads_to_an_event_with_its_shapes_though_it_is_thinned_out(page, monkeypatch):
    monkeypatch.setattr(html, "MAX_EVENTS", 200)
    rare = [event("aten::mul", 8.5 + 10 * at, 0.5, **{"Input Dims": [[size]]}) for at, size in enumerate((11, 22))]
    show(open_report(page, write("t.json", [*many_events(2000), *rare])), "Operators")
    choose(page, "Group by", "shapes")
    page.locator("tr", has_text="[[22]]").get_by_role("button").click()
    expect(page.locator("#event-details")).to_contain_text(re.compile(r"^aten::mul.*Shapes\[\[22\]\]"))


def test_a_line_that_calls_no_operator_has_events(page):
    def tokenise():
        time.sleep(0.3)

    with profiler.record("out"):
        torch.ones(4).neg()
        tokenise()
    show(open_report(page, "out"), "Operators")
    choose(page, "Group by", "sources")
    page.get_by_role("button", name="in tokenise").click()
    expect(page.locator("#event-details")).to_contain_text(re.compile(r"in tokenise.*sampled Python.*Time\d{3} ms"))


def test_a_kernel_has_the_source_of_its_own_launch_and_the_part_of_its_name_that_differs(page):
    long = "void at::native::vectorized_elementwise_kernel<4, at::native::{}<float>, std::array<char*, 3ul> >(int)"
    events = [step(1, 1, 1000)]
    for at, (function, length) in enumerate((("Encode", 300), ("Decode", 20))):
        events.append(event(f"model.py(1): {function.lower()}", 5 + 400 * at, 100, "python_function"))
        events += launch("aten::add", 10 + 400 * at, long.format(function), 30 + 400 * at, length)
    show(open_report(page, write("t.json", events)), "Kernels")
    expect(page.locator("tbody td:nth-child(1)")).to_have_text(
        ["vectorized_elementwise_kernel…Encode…", "vectorized_elementwise_kernel…Decode…"]
    )
    expect(page.locator("tbody td:nth-child(4)")).to_have_text(["model.py in encode", "model.py in decode"])


def test_communication_that_is_not_hidden_is_the_jsons_exposed_communication(page):
    """The CPU is busy all along, so the collective holds nothing up."""
    events = [step(1, 1, 10_000), *launch("nccl:all_reduce", 5, "ncclKernel_AllReduce", 20, 4000, stream=9)]
    events += [one for at in range(100, 9900, 100) for one in launch("aten::add", at, "add", at + 10, 10)]
    show(open_report(page, write("t.json", events, rank=0)), "Ranks")
    assert analyse("t.json").captures[0].ranks[0].device.exposed_communication_us == pytest.approx(3600, abs=15)
    table = page.get_by_role("table", name="collectives")
    column = table.locator("th").all_inner_texts().index("Not hidden")
    expect(table.locator("td").nth(column)).to_have_text(re.compile(r"^3\.61? ms"))


def test_a_step_has_one_length_when_the_gpu_ends_it_later(page):
    open_report(page, write("t.json", [step(1, 1, 2410), *launch("aten::mm", 5, "gemm", 20, 10_681)]))
    expect(page.locator(".verdict")).to_contain_text("A step takes 10.7 ms")
    expect(page.locator(".bars > :nth-child(3n)")).to_have_text(["10.7 ms", "10.7 ms"])
    show(page, "Ranks")
    expect(page.locator("main")).not_to_contain_text("2.41")


def test_the_chosen_rank_and_the_critical_path_come_on_screen(page):
    open_report(page, write_job("job", ranks=8, slow=5))
    choose(page, "Rank", "7")
    for rank, go in (
        (7, lambda: show(page, "Timeline")),
        (6, lambda: choose(page, "Rank", "6")),
        (5, lambda: (show(page, "Overview"), page.get_by_text("See the critical path").click())),
    ):
        go()
        is_open(page, "Timeline")
        timeline_of(page)[0].hover(position={"x": 400, "y": 24 + 18 + 9})
        expect(page.locator("#tooltip")).to_contain_text(f"Rank {rank}")


def test_next_visits_events_that_start_together(page):
    show(open_report(page, write_job("job")), "Timeline")
    page.get_by_label("Find events").fill("Optimizer.step")
    for rank in (1, 0, 1):
        page.get_by_role("button", name="Next").click()
        expect(page.locator("#event-details")).to_contain_text(f"Rank {rank}")


def test_the_automatic_baseline_is_never_the_later_capture(page):
    for name, compute, skew in (("after", 60_000, 10**7), ("before", 40_000, 0), ("third", 80_000, 10**8)):
        write_job(f"log/{name}", compute=compute, skews={0: skew, 1: skew})
    show(open_report(page, "log"), "Compare")
    expect(page.get_by_label("Baseline", exact=True)).to_have_value("before")
    choose(page, "Capture", "before")
    expect(page.get_by_text("No earlier capture")).to_be_visible()
    choose(page, "Capture", "after")
    expect(page.locator(".verdict")).to_contain_text("100 ms in A and 120 ms in B")


def test_the_first_screen_has_the_idle_gpu_the_gains_range_the_roofline_and_the_kernels(page):
    events = [step(1, 1, 10_000), *matmul(5, 1024, "small_gemm", 100), *matmul(9300, 4096, "large_gemm", 600)]
    events.append(event("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 200, 9000, "user_annotation"))
    open_report(page, write("t.json", events, deviceProperties=H100))
    expect(page.get_by_text("The GPU is idle 93% of the time")).to_be_in_viewport()
    expect(page.locator(".finding > :first-child").first).to_contain_text(re.compile(r"saved by its fix.* to .* ms"))
    expect(page.get_by_role("table", name="largest kernels").locator("td").first).to_have_text("large_gemm")
    plot = page.get_by_role("group", name="Roofline")
    expect(plot).to_contain_text("16-bit: 989 TFLOP/s")
    small, large = (plot.get_by_role("link", name=str(size)) for size in (1024, 4096))
    assert small.bounding_box()["y"] > large.bounding_box()["y"]
    small.press("Enter")
    expect(page.locator("#event-details")).to_contain_text(re.compile(r"^aten::mm.*1024.*small_gemm"))


def test_the_heat_map_works_by_keyboard(page):
    show(open_report(page, write_job("job", ranks=3)), "Ranks")
    page.get_by_label("Arrange by").focus()
    for key in ("Tab", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#heat-cell")).to_contain_text("Rank 2, step 1")
    page.keyboard.press("Enter")
    expect(timeline_of(page)[1]).to_contain_text("Showing 100 ms from 100 ms")
    expect(page.get_by_label("Rank", exact=True)).to_have_value("2")


def test_on_a_phone_all_tabs_are_on_screen_and_two_fingers_zoom(chromium, demo):
    page = chromium.new_page(viewport={"width": 375, "height": 700}, has_touch=True, is_mobile=True)
    open_report(page, demo[0])
    for tab in page.get_by_role("tab").all()[::-1]:
        expect(tab).to_be_in_viewport(ratio=1)
        show(page, tab.inner_text())
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    show(page, "Timeline")
    canvas, status = timeline_of(page)
    canvas.scroll_into_view_if_needed()
    whole, y, device = status.inner_text(), canvas.bounding_box()["y"] + 60, page.context.new_cdp_session(page)
    for kind, fingers in (("touchStart", (200, 240)), ("touchMove", (170, 300)), ("touchEnd", ())):
        points = [{"x": x, "y": y, "id": at} for at, x in enumerate(fingers)]
        device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(status).not_to_have_text(whole)
    page.close()
