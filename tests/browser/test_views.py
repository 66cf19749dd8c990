"""What each view says, and where it leads."""

import os
import re
import time
from pathlib import Path

import msgspec
import pytest
import torch
from browsing import TABS, choose, is_open, open_report, pixels, show, timeline_of
from built_recordings import write_dumps, write_snapshot
from built_traces import event, launch, step, write, write_job
from playwright.sync_api import expect
from support import SHARED_TRACES, cli, needs_gpu_traces, traces

import profiler
from benchmarks.simulated_jobs import collective, simulate, work, write_traces
from benchmarks.simulated_records import write_job as write_records
from profiler import analyse
from profiler.records.monitor_record import MonitorRecord, Stretch
from profiler.storage.file_systems import write_atomic

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=window.hacked=1>{{ 7 * 7 }}"


def test_a_users_tour_of_the_demo(page, demo, open_either):
    view = open_either(demo[0])
    expect(view.locator("main .verdict")).to_have_text(analyse(demo[0]).captures[0].verdict)
    expect(view.locator(".stack.path")).to_have_attribute("aria-label", re.compile(r"Data loading \d+% on rank 1"))
    straggler = view.locator(".finding", has_text="the DataLoader")
    expect(straggler).to_have_count(1)
    expect(straggler).to_contain_text(re.compile(r"saved by its fix.*Rank 1 holds back the others.*demo_job.py:\d+"))
    straggler.get_by_text("See the evidence").click()
    expect(view.locator(".bars .blamed")).to_have_text("Rank 1 (straggler)")
    for tab in TABS:
        show(view, tab)
    show(view, "Monitor")
    expect(view.locator(".finding", has_text="the DataLoader")).to_have_count(1)

    show(view, "Code")
    expect(view.locator(".flame")).not_to_contain_text("spans.py")
    view.locator(".flame button", has_text="__getitem__").first.click()
    expect(view.get_by_text("Show all calls")).to_be_visible()
    assert view.locator(".flame button", has_text="__getitem__").first.evaluate("box => box.style.width") == "100%"

    show(view, "Operators")
    view.get_by_label("Search operators").fill("aten::add")
    names = view.locator("tbody td:first-child")
    assert len(found := names.all_inner_texts()) > 1
    assert all("aten::add" in name for name in found)
    view.get_by_role("button", name="Calls").click()
    calls = [int(text.replace(",", "")) for text in view.locator("tbody td:nth-child(2)").all_inner_texts()]
    assert calls == sorted(calls, reverse=True)
    choose(view, "Rank", "0")
    expect(view.get_by_role("heading", name="Operators of rank 0")).to_be_visible()
    view.get_by_role("tab", name="Operators").press("ArrowRight")
    expect(view.get_by_text("No kernels in this trace")).to_be_visible()
    expect(view.get_by_role("tab", name="Kernels")).to_be_focused()

    show(view, "Operators")
    view.get_by_role("button", name="aten::addmm", exact=True).click()
    expect(view.locator("#event-details")).to_contain_text(re.compile(r"aten::addmm.*Rank 0.*Shapes.*Source"))
    with page.expect_download() as download:
        view.get_by_role("button", name="Download the trace").click()
    assert Path(download.value.path()).read_bytes() == traces(demo[0])[0].read_bytes()


def test_chosen_fixes_give_the_step_that_they_make_together(page):
    """Each rank hides the other's fault, so the two gains together are more than their sum."""
    faults = [[work("data_loading", 50_000)], [work("data_loading", 20_000), work("gc_pause", 40_000)]]
    programs = [[[*own, work("compute", 40_000), collective("0", (0, 1), 100)]] * 6 for own in faults]
    view = open_report(page, write_traces("job", simulate(programs)))
    boxes = view.get_by_role("checkbox")
    expect(boxes).to_have_count(2)
    boxes.first.check()
    expect(view.locator("#with-fixes")).to_contain_text(re.compile(r"from 100 ms to about [89]\d ms"))
    boxes.last.check()
    expect(view.locator("#with-fixes")).to_contain_text("from 100 ms to about 43 ms")
    expect(view.locator(".verdict")).to_contain_text("it would take about 43 ms")


def test_modules_are_a_tree_with_forward_and_backward(page):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(256, 256))), torch.nn.ReLU())
    with profiler.record("out", level="level2"):
        model(torch.ones(256, 256)).sum().backward()
    show(open_report(page, "out"), "Code")
    table = page.get_by_role("table", name="modules")
    expect(table.locator("th")).to_have_text(["Module", "Class", "Calls", "Forward", "Backward", ""])
    expect(table).not_to_contain_text("Linear")
    table.get_by_role("button", expanded=False).click()
    expect(table.locator("tr", has_text="Linear").locator("td").nth(4)).to_have_text(re.compile(r"^[1-9].* [µm]s"))


def test_the_evidence_of_a_python_finding_marks_its_function(page):
    def tokenise():
        time.sleep(0.3)

    with profiler.record("out"):
        torch.ones(4).neg()
        tokenise()
    open_report(page, "out").get_by_text("See the evidence").first.click()
    expect(page.locator(".flame .marked")).to_have_text("test_views.py in tokenise")


def test_a_kernel_has_each_launcher_with_its_share(page):
    calls = [launch(name, 10 + at * 100, "add", 30 + at * 100, 50) for at, name in enumerate(["a::x"] * 3 + ["a::y"])]
    show(open_report(page, write("t.json", [step(1, 1, 500), *(one for call in calls for one in call)])), "Kernels")
    expect(page.locator("tbody td").nth(2)).to_have_text("75%, 3 calls: a::x\n25%, 1 call: a::y")


@needs_gpu_traces
def test_a_real_job_has_one_figure_for_communication_and_its_costliest_call(page):
    finding = open_report(page, SHARED_TRACES / "nccl_two_ranks").locator(".finding", has_text="communication")
    expect(finding).to_contain_text("The costliest moves 419 MB")
    show(page, "Timeline")
    canvas, _ = timeline_of(page)
    assert int(canvas.get_attribute("data-height")) <= canvas.bounding_box()["height"]


def test_one_ranks_trace_cannot_tell_who_is_late(page):
    (write_job("job") / "rank1.pt.trace.json").unlink()
    show(open_report(page, "job"), "Ranks")
    expect(page.locator(".verdict")).to_contain_text("cannot be told. There is no readable trace of rank 1.")


def test_every_view_of_a_cut_trace_warns(page):
    trace = write(
        "t.json", [step(1, 1, 9000), *(one for at in range(50) for one in launch("op", at * 99, "k", at * 99, 9))]
    )
    os.truncate(trace, trace.stat().st_size // 2)
    open_report(page, trace)
    for tab in ("Overview", "Operators", "Kernels", "Timeline"):
        show(page, tab)
        expect(page.locator(".warning", has_text="cut").first).to_be_visible()
        expect(page.locator("main")).not_to_contain_text("whole capture")


def test_compare_says_what_diff_says(open_either):
    write_job("log/a"), write_job("log/b", compute=60_000), write_job("log/c")
    write("log/d/t.json", [event("aten::mm", 1, 500)])
    os.truncate("log/c/rank0.pt.trace.json", 1500)
    view = open_either("log")
    show(view, "Compare")
    choose(view, "Baseline", "a")
    expect(view.get_by_text("Only one of the two has step marks")).to_be_visible()
    assert "Only one of the two has step marks" in cli("diff", "log/a", "log/d", status=2).stderr
    choose(view, "Capture", "c")
    expect(view.locator("main .warning").first).to_contain_text("A trace of B is cut short")
    choose(view, "Capture", "b")
    expect(view.get_by_label("Baseline", exact=True)).to_have_value("a")
    expect(view.locator(".verdict")).to_contain_text("100 ms in A and 120 ms in B")
    assert view.locator(".verdict").inner_text() in " ".join(cli("diff", "log/a", "log/b").stdout.split())


def test_hostile_names_stay_text_beside_an_unreadable_rank(page):
    folder = write_job("all/<b onmouseover=x>", ranks=3, operator=HOSTILE)
    (folder / "rank2.pt.trace.json").write_text("garbage")
    write("all/0/t.pt.trace.json", [step(1, 1, 99), *launch("__proto__", 1, HOSTILE, 20, 50)])
    view = open_report(page, "all")
    expect(view.locator("main .warning")).to_contain_text("Rank 2 is unreadable")
    for tab in TABS:
        show(view, tab)
        assert view.locator("img, b[onmouseover]").count() == 0
    show(view, "Operators")
    view.get_by_role("button", name=HOSTILE).first.click()
    expect(view.locator("#event-details h3")).to_have_text(HOSTILE)
    assert page.evaluate("window.hacked") is None


def test_the_late_one_of_1024_ranks_can_be_seen_and_opened(page):
    def program(rank):
        own = range(rank - rank % 8, rank - rank % 8 + 8)
        return [
            [work("compute", 20_000 + 20_000 * (rank == 701)), collective(f"tensor{own[0]}", own, 100), *across(rank)]
        ] * 3

    def across(rank):
        return [collective(f"data{rank % 8}", range(rank % 8, 1024, 8), 100, elements=2000)]

    show(open_report(page, write_traces("job", simulate(list(map(program, range(1024)))))), "Ranks")
    expect(page.locator("tbody td").first).to_have_text("Rank 701 (straggler)")
    canvas = page.locator("canvas.heat")
    assert canvas.bounding_box()["height"] < 600
    x, y = pixels(canvas, "r > 150 && b < 30")[-1]
    canvas.hover(position={"x": x - 4, "y": y - 4})
    expect(page.locator("#tooltip")).to_contain_text("Rank 701, step 2")
    choose(page, "Arrange by", "Group of 8")
    expect(page.get_by_text("▼ marks Group 696-703")).to_be_visible()
    x, y = pixels(canvas, "r > 150 && b < 30")[-1]
    canvas.click(position={"x": x - 4, "y": y - 4})
    is_open(page, "Timeline")
    expect(page.get_by_label("Rank", exact=True)).to_have_value("701")
    choose(page, "Rank", "150")
    expect(page.get_by_text("This file has no timeline for rank 150")).to_be_visible()


def test_other_formats_and_the_monitors_findings(open_either):
    write_records(Path("logs"), 16, slow=3)
    write_dumps("logs/dumps")
    write_snapshot("logs/oom.pickle", 500_000_000)
    view = open_either("logs")
    expect(view.locator(".finding", has_text="Memory ran out")).to_be_visible()
    show(view, "Memory")
    expect(view.locator("main")).to_contain_text("model.py:12 in forward")
    show(view, "Monitor")
    expect(view.locator("main > :first-child")).to_contain_text(re.compile("Rank 3 holds back.*data.py:12 in decode"))
    view.get_by_label("Run", exact=True).select_option(index=1)
    expect(view.locator(".finding", has_text="Rank 2 waits for it in all_reduce 21")).to_be_visible()
    for tab in TABS:
        show(view, tab)


def test_a_stall_does_not_flatten_a_slowdown_and_a_captures_mark_opens_it(page):
    times = [12e6 if at == 50 else 1e5 if at < 100 else 1.4e5 for at in range(200)]
    stretches = [Stretch(at, 1, time, time, 10**9, None) for at, time in enumerate(times)]
    record = MonitorRecord(
        run="r", rank=0, host="h", stretches=stretches, captures=[(120, 123)], capture_sources={120: "monitor"}
    )
    write_atomic(Path("log/monitor/r/rank00000/rank00000.monitor.json"), msgspec.json.encode(record))
    write_job("log/r_step00000120"), write_job("log/z")
    show(open_report(page, "log"), "Monitor")
    chart = page.get_by_role("img", name="Step time")
    line = chart.locator("path:not(.mark)").last.get_attribute("d")
    heights = [float(point.split(",")[1]) for point in line[1:].split("L")]
    assert heights[0] - heights[-1] > 40
    expect(page.get_by_text("Values of up to 12 s are off the scale")).to_be_visible()
    chart.drag_to(chart, source_position={"x": 700, "y": 99}, target_position={"x": 1000, "y": 99})
    expect(page.get_by_text(re.compile(r"Showing step \d\d+ to step 1[45]\d")).first).to_be_visible()
    chart.locator(".band").hover()
    expect(page.locator("#tooltip")).to_contain_text(
        "Steps 120 to 122 were captured because the monitor saw a slowdown"
    )
    chart.locator(".band").click()
    is_open(page, "Overview")
    expect(page.get_by_label("Capture")).to_have_value("r_step00000120")


def test_memory_is_stacked_by_part_and_the_wall_clock_is_shown(page):
    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.AdamW(model.parameters())
    window = {"save_path": "out", "start_step": 2, "end_step": 3, "with_memory": True}
    with profiler.Profiler({"static_param": window, "monitor": {"enable": True}}) as prof:
        prof.attach(model, optimizer)
        for _ in range(4):
            model(torch.ones(512, 512)).sum().backward(), optimizer.step(), prof.step()
    open_report(page, "out")
    expect(page.locator(".accounts")).to_contain_text(re.compile("Weights 1.05 MB.*went to steps that were kept"))
    page.get_by_text("See the memory over time").click()
    is_open(page, "Memory")
    expect(page.locator(".legend")).to_contain_text("WeightsGradientsOptimizer stateActivations")
    expect(page.locator("main")).to_contain_text(
        re.compile("weights 1.05 MB.*a batch of up to.*The limit of .* is far above")
    )
    assert page.locator("svg .area").count() >= 4
    show(page, "Monitor")
    expect(page.locator("section", has_text="The wall clock")).to_contain_text("went to steps that were kept")
