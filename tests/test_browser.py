"""The report and the TensorBoard tab, in real headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
from pathlib import Path

import psutil
import pytest
from built_recordings import write_dumps, write_snapshot
from built_traces import event, launch, step, write, write_job
from support import cli, get, load, serving, traces

from benchmarks.simulated_records import write_job as write_records
from profiler import analyse
from profiler.report import html

sync_api = pytest.importorskip("playwright.sync_api", reason="the browser tests need Playwright")
expect = sync_api.expect
expect.set_options(timeout=60_000)
CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
TABS = ("Overview", "Ranks", "Operators", "Kernels", "Memory", "Timeline", "Monitor", "Compare")
HOSTILE = "</script><img src=x onerror=window.hacked=1>{{ 7 * 7 }}"


@pytest.fixture
def page():
    if CHROMIUM is None:
        pytest.skip("no Chromium on PATH: install it, or name it in CHROMIUM")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        page, problems = browser.new_page(viewport={"width": 1400, "height": 900}), []

        def on_console(message):
            # TensorBoard's own page has complaints of its own.
            if message.type == "error" and re.search(r"step_profiler|^file:|^$", message.location["url"]):
                problems.append(message.text)

        def refuse(route):
            problems.append(f"outside request: {route.request.url}")
            route.abort()

        page.on("console", on_console)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), refuse)
        yield page
        browser.close()
    assert problems == []


def open_report(page, path):
    cli("report", path, "-o", "report.html")
    page.goto(Path("report.html").absolute().as_uri())
    return page


def open_tab(page, address):
    page.goto(f"{address}/#step_profiler")
    return page.frame_locator("iframe[src*='step_profiler']")


def show(view, tab):
    view.get_by_role("tab", name=tab).click()
    expect(view.get_by_role("tab", name=tab)).to_have_attribute("aria-selected", "true")
    expect(view.locator("main")).not_to_have_attribute("aria-busy", "true")
    expect(view.locator("main")).not_to_contain_text("could not be shown")


@pytest.mark.parametrize("delivery", ["file", "tensorboard"])
def test_a_users_tour_of_the_demo(page, demo, tensorboard, delivery):
    view = open_report(page, demo[0]) if delivery == "file" else open_tab(page, tensorboard(demo[0]))
    straggler = view.locator(".finding", has_text="Rank 1 holds back the others")
    straggler.get_by_text("See the evidence").click()
    expect(view.locator(".bars .blamed")).to_have_text("Rank 1 (straggler)")
    for tab in TABS:
        show(view, tab)

    show(view, "Operators")
    view.get_by_label("Search operators").fill("aten::add")
    names = view.locator("tbody td:first-child")
    assert len(found := names.all_inner_texts()) > 1
    assert all("aten::add" in name for name in found)
    view.get_by_role("button", name="Calls").click()
    calls = [int(text.replace(",", "")) for text in view.locator("tbody td:nth-child(2)").all_inner_texts()]
    assert calls == sorted(calls, reverse=True)
    assert names.all_inner_texts() != found
    view.get_by_label("Rank", exact=True).select_option("0")
    expect(view.get_by_role("heading", name="Operators of rank 0")).to_be_visible()

    view.get_by_role("tab", name="Operators").press("ArrowRight")
    expect(view.get_by_text("No kernels in this trace")).to_be_visible()
    expect(view.get_by_role("tab", name="Kernels")).to_be_focused()

    show(view, "Timeline")
    status, canvas = view.locator("#timeline-status"), view.locator("canvas")
    expect(status).to_contain_text("Showing")
    whole = status.inner_text()
    canvas.hover(position={"x": 400, "y": 24 + 18 + 9})
    expect(view.locator("#tooltip")).to_contain_text("ProfilerStep#1")
    page.mouse.wheel(0, -600)
    expect(status).not_to_have_text(whole)
    zoomed = status.inner_text()
    canvas.press("ArrowRight")
    expect(status).not_to_have_text(zoomed)
    canvas.press("0")
    expect(status).to_have_text(whole)
    view.get_by_label("Find events").fill("Optimizer.step")
    expect(status).to_contain_text("8 events match")
    with page.expect_download() as download:
        view.get_by_role("button", name="Download the trace").click()
    assert Path(download.value.path()).read_bytes() == traces(demo[0])[0].read_bytes()

    light = view.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    view.get_by_label("Switch between light and dark").click()
    expect(view.locator("body")).not_to_have_css("background-color", light)


def test_hostile_names_stay_text_beside_an_unreadable_rank(page):
    folder = write_job("all/<b onmouseover=x>", ranks=3, operator=HOSTILE)
    (folder / "rank2.pt.trace.json").write_text("garbage")
    write("all/0/t.pt.trace.json", [step(1, 1, 99), *launch("__proto__", 1, HOSTILE, 20, 50)])
    view = open_report(page, "all")
    expect(view.locator(".warning")).to_contain_text("Rank 2 is unreadable")
    for tab in TABS:
        show(view, tab)
        assert view.locator("img, b[onmouseover]").count() == 0
    expect(view.get_by_role("cell", name=HOSTILE)).to_have_count(2)
    assert page.evaluate("window.hacked") is None


def test_256_ranks_fit_on_one_screen(page):
    view = open_report(page, write_job("job", ranks=256, slow=201))
    show(view, "Ranks")
    expect(view.locator(".columns > div")).to_have_count(256)
    expect(view.locator(".columns > .blamed")).to_have_count(1)
    expect(view.locator("tbody td").first).to_have_text("Rank 201 (straggler)")
    view.get_by_label("Rank", exact=True).select_option("150")
    show(view, "Operators")
    expect(view.get_by_text("This file has no operators for rank 150")).to_be_visible()


def many_events(count):
    return [step(1, 1, count * 10), *(event("aten::add", 1 + n * 10, 1 + n % 7) for n in range(count))]


def test_the_file_says_when_it_thins_out_events(page, monkeypatch):
    monkeypatch.setattr(html, "MAX_EVENTS", 500)
    monkeypatch.setattr(html, "MAX_EMBEDDED_TRACE_BYTES", 0)
    Path("report.html").write_text(html.render(analyse(write("t.json", many_events(2000)))))
    page.goto(Path("report.html").absolute().as_uri())
    show(page, "Timeline")
    expect(page.locator("#timeline-status")).to_contain_text("thinned out")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download these events").click()
    assert sum(item["ph"] == "X" for item in json.loads(Path(download.value.path()).read_text())["traceEvents"]) == 500


def test_view_picks_up_captures_and_late_ranks_and_gives_detail_on_zoom(page):
    os.mkdir("log")
    with serving() as start:
        server = start(["-m", "profiler", "view", "log", "--port", 0], stdout=subprocess.PIPE)
        address = server.stdout.readline().strip()
        assert {link.laddr.ip for link in psutil.Process(server.pid).net_connections() if link.status == "LISTEN"} == {
            "127.0.0.1"
        }
        base = address.replace("localhost", "127.0.0.1").partition("/#")[0]
        page.goto(f"{base}/data/plugin_entry.html?name=step_profiler")
        expect(page.get_by_text("No captures yet")).to_be_visible()

        write_job("later"), os.mkdir("log/a")
        os.rename("later/rank0.pt.trace.json", "log/a/rank0.pt.trace.json")
        expect(page.locator(".warning")).to_contain_text("Rank 1: no trace")
        os.rename("later/rank1.pt.trace.json", "log/a/rank1.pt.trace.json")
        expect(page.get_by_text("Rank 1 holds back the others")).to_be_visible()

        write("b/t.json", many_events(70_000)), os.rename("b", "log/b")
        page.get_by_label("Capture").select_option("b")
        show(page, "Timeline")
        expect(page.locator("#timeline-status")).to_contain_text("thinned out")
        page.get_by_label("Zoom in").click(click_count=3)
        expect(page.locator("#timeline-status")).not_to_contain_text("thinned out")


def test_the_tab_serves_nothing_outside_the_log_folder(tensorboard, demo):
    os.makedirs("log/linked")
    os.symlink(traces(demo[0])[0], "log/linked/rank0.pt.trace.json.gz")
    os.symlink(demo[0], "log/folder")
    write_job("outside")
    address = tensorboard("log")
    assert json.loads(get(f"{address}/data/plugins_listing"))["step_profiler"]["enabled"] is False
    assert load("log/linked/rank0.pt.trace.json.gz")
    for folder in ("linked", "folder", "../outside", Path("outside").absolute()):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(f"{address}/data/plugin/step_profiler/trace?folder={folder}&rank=0")


@pytest.mark.parametrize("delivery", ["file", "tensorboard"])
def test_other_formats_and_the_monitors_findings(page, tensorboard, delivery):
    write_records(Path("logs"), 16, slow=3)
    write_dumps("logs/dumps")
    write_snapshot("logs/oom.pickle", 500_000_000)
    view = open_report(page, "logs") if delivery == "file" else open_tab(page, tensorboard("logs"))
    expect(view.locator(".finding", has_text="Memory ran out")).to_be_visible()
    show(view, "Memory")
    expect(view.locator("main")).to_contain_text("model.py:12 in forward")
    show(view, "Monitor")
    expect(view.locator(".finding", has_text="Rank 2 waits for it in all_reduce 21")).to_be_visible()
    view.get_by_label("Run").select_option("simulated")
    expect(view.locator(".finding", has_text="Rank 3 holds back the others")).to_contain_text("data.py:12 in decode")
    for tab in TABS:
        show(view, tab)
