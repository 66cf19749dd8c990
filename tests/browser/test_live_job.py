"""What the tab says of a job that hangs, dies and starts again, and of files that come and go."""

import os
import re
import shutil
import time
from pathlib import Path

import msgspec
import pytest
from browsing import choose, is_open, open_report, open_tab, show
from built_traces import event, step, write, write_job
from playwright.sync_api import expect
from support import job_file, serving, wait_for

from profiler.records.monitor_record import MonitorRecord, Stretch
from profiler.storage.file_systems import write_atomic

pytestmark = pytest.mark.slow


def write_record(**fields):
    record = MonitorRecord(run="r", rank=0, host="h", stretches=[Stretch(0, 1, 1e5, 1e5, 10**9, None)], **fields)
    write_atomic(Path("log/monitor/r/rank00000/rank00000.monitor.json"), msgspec.json.encode(record))


def test_the_page_follows_a_job_through_captures_a_hang_a_kill_and_a_restart(page, tensorboard):
    with serving() as start:
        first = start([job_file("monitor/obeys_files")])
        wait_for(lambda: list(Path("out").rglob("*.monitor.json")))
        view = open_tab(page, tensorboard("out"))
        state, alarm, news = view.locator("#job-state"), view.locator(".alarm"), view.locator(".news")
        expect(state).to_contain_text(re.compile(r"State: running. Last heard at .*, \d+ s ago"))
        for is_last in (False, True):
            write_atomic(Path("capture"), b"2")
            expect(news).to_be_visible()
            is_open(view, "Monitor")
            news.get_by_text("Open it" if is_last else "Dismiss").click()
        is_open(view, "Overview")
        expect(view.get_by_label("Capture", exact=True)).to_have_value(max(Path("out").glob("*_step*")).name)
        view.get_by_text("See the whole job").click()
        is_open(view, "Monitor")
        page.goto(re.sub(r"&sp\.run=[^&]*", "", page.url))

        show(view, "Operators")
        Path("hang").touch()
        expect(alarm).to_contain_text(re.compile("hung.*in wait_for_a_lock"))
        alarm.get_by_text("Open Monitor").click()
        os.remove("hang")
        expect(alarm).to_be_hidden()
        expect(view.locator(".finding.over")).to_contain_text(re.compile("Over.*went on"))

        first.kill()
        expect(state).to_contain_text("State: killed")
        expect(alarm).to_be_visible()
        expect(view.get_by_text("steps a second, while it ran")).to_be_visible()

        start([job_file("monitor/obeys_files")])
        expect(view.locator("#run-state")).to_contain_text("State: running")
        expect(alarm).to_be_hidden()
        choose(view, "Run", min(os.listdir("out/monitor")))
        Path("hang").touch()
        expect(alarm).to_contain_text("hung")
        expect(view.locator("#run-state")).to_contain_text("State: killed")


def test_a_job_that_writes_nothing_more_turns_silent_and_its_last_capture_never_finished(page, tensorboard):
    address = tensorboard("log")
    view = open_tab(page, address)
    expect(view.get_by_text("No captures yet")).to_be_visible()
    write_record(written_at=time.time() - 20, flush_seconds=1, step=121, captures=[(120, 123)])
    expect(view.locator(".captures")).to_contain_text("has not finished yet")
    expect(view.locator(".alarm")).to_contain_text("is silent")
    expect(view.locator(".captures")).to_contain_text(re.compile("^A capture began at step 120 .* never finished"))
    expect(open_report(page, "log").locator("#job-state")).to_contain_text("State when this file was made: silent")


def write_stock_trace(path, rank, began, world_size=2):
    steps = [step(number, began + number * 1000, 1000) for number in range(3)]
    return write(path, [*steps, *(event("aten::mm", one["ts"] + 5, 900) for one in steps)], rank, world_size)


def test_a_capture_keeps_its_identity_and_its_workers_names(page, tensorboard):
    for cycle in (1, 2):
        write_stock_trace(f"log/stock/beta_2.{cycle}.pt.trace.json", 1, cycle * 1e7)
    write_job("log/z")
    view = open_tab(page, tensorboard("log"))
    cycles = view.get_by_label("Capture").locator("option", has_text="stock, steps 0-2")
    expect(cycles).to_have_count(2)
    chosen, name = cycles.first.get_attribute("value"), cycles.first.inner_text()
    choose(view, "Capture", chosen)
    show(view, "Ranks")

    # The late rank began earlier, and a capture is named by when it began.
    late = write_stock_trace("late.json", 0, 1e7 - 1500).rename("log/stock/alpha_1.1.pt.trace.json")
    expect(view.get_by_label("Rank", exact=True).locator("option")).to_have_text(["0: alpha_1", "1: beta_2"])
    expect(cycles.first).not_to_have_text(name)
    os.truncate(late, late.stat().st_size * 2 // 3)
    expect(view.locator("main")).to_contain_text("cut")
    expect(view.get_by_label("Capture")).to_have_value(chosen)


def test_ranks_in_a_folder_for_each_host_are_one_capture(page, tensorboard):
    for rank, host in enumerate(("alder", "birch")):
        for run in ("first", "second"):
            trace = write_job("whole", compute=40_000 + len(run)) / f"rank{rank}.pt.trace.json"
            os.renames(trace, f"log/{run}/{host}/{trace.name}")
    view = open_tab(page, tensorboard("log"))
    expect(view.get_by_text("Rank 1 holds back the others")).to_be_visible()
    expect(view.get_by_label("Capture").locator("option")).to_have_text(["first", "second"])


def test_a_deleted_trace_is_named_and_a_capture_that_is_arriving_is_not_compared(page, tensorboard, demo):
    own = next(demo[0].glob("*_step*"))
    shutil.copytree(own, "log/a")
    shutil.copytree(
        own, "log/b", ignore=shutil.ignore_patterns("rank00001.pt*", "rank00001.summary*"), copy_function=shutil.copy
    )
    view = open_tab(page, tensorboard("log"))
    show(view, "Compare")
    view.get_by_label("Baseline", exact=True).select_option(index=0)
    expect(view.locator("main")).to_contain_text(re.compile("cannot be compared.*Rank 1 is still being written"))
    view.get_by_label("Capture", exact=True).select_option(index=0)
    show(view, "Overview")
    os.remove("log/a/rank00001.pt.trace.json.gz")
    choose(view, "Rank", "1")
    show(view, "Timeline")
    expect(view.get_by_text("The trace of rank 1 has been deleted")).to_be_visible()


def test_an_open_list_of_warnings_stays_open(page):
    trace = write("t.json", [step(1, 1, 900), step(2, 1, 0), event("aten::mm", 5, 800)])
    show(open_report(page, trace), "Timeline")
    page.locator(".warnings summary").click()
    expect(page).to_have_url(re.compile("warnings=open"))
    page.reload()
    expect(page.locator(".warnings details .warning")).to_be_visible()
