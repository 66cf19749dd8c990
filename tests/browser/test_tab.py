"""The tab beside a job that runs, and on servers and storage as people have them."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
from pathlib import Path

import psutil
import pytest
from browsing import TABS, choose, is_open, open_tab, show, timeline_of
from built_traces import many_events, write, write_job
from playwright.sync_api import expect
from support import free_port, get, is_listening, load, python, serving, traces, wait_for

from benchmarks.simulated_records import write_job as write_records

pytestmark = pytest.mark.slow

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


def test_view_follows_captures_that_come_and_go(page, demo):
    os.mkdir("log")
    with serving() as start:
        server = start(["-m", "profiler", "view", "log", "--port", 0], stdout=subprocess.PIPE)
        address = server.stdout.readline().strip()
        listening = {link.laddr.ip for link in psutil.Process(server.pid).net_connections() if link.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        base = address.replace("localhost", "127.0.0.1").partition("/#")[0]
        page.goto(f"{base}/data/plugin_entry.html?name=step_profiler")
        expect(page.get_by_text("No captures yet")).to_be_visible()

        # A rank's manifest comes before its trace.
        late = traces(demo[0])[1]
        shutil.copytree(
            late.parent, "a", ignore=shutil.ignore_patterns(late.name, "*summary.json"), copy_function=shutil.copy
        )
        os.rename("a", "log/a")
        expect(page.locator(".verdict")).to_contain_text("Rank 1 is still being written")
        expect(page.locator("main")).not_to_contain_text(re.compile("nreadable|recover|Findings"))
        shutil.copy(late, "log/a")
        expect(page.get_by_text("Rank 1 holds back the others")).to_be_visible()

        write("b/t.json", many_events(70_000)), os.rename("b", "log/b")
        choose(page, "Capture", "b")
        show(page, "Timeline")
        expect(page.locator("#timeline-status")).to_contain_text("thinned out")
        page.get_by_label("Zoom in").click(click_count=3)
        expect(page.locator("#timeline-status")).not_to_contain_text("thinned out")

        write_job("log/c")
        show(page, "Compare")
        page.get_by_label("Baseline", exact=True).select_option(index=1)
        shutil.rmtree("log/a")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("The baseline a.* is no longer here"))
        shutil.rmtree("log/b")
        expect(page.get_by_role("alert")).to_contain_text("The capture b/t is no longer here")
        page.get_by_text("Open the latest").click()
        expect(page.get_by_label("Capture")).to_have_value("c")


def test_the_tab_keeps_the_users_place_and_follows_tensorboards_theme_and_server(page):
    write_records(Path("log"), 16, slow=3)
    port = free_port()
    command = ["-m", "tensorboard.main", "--logdir", "log", "--host", "127.0.0.1", "--port", port]
    with serving() as start:
        start(command, port)
        view = open_tab(page, f"http://127.0.0.1:{port}")
        view.get_by_label("Zoom in on Step time").click()
        expect(view.get_by_text("Showing step 12,775").first).to_be_visible()
        view.get_by_role("button", name="Timer").click()
        write_records(Path("log"), 16, slow=5)
        expect(view.locator(".finding").first).to_contain_text("Rank 5 holds back")
        expect(view.get_by_text("Showing step 12,775").first).to_be_visible()
        expect(view.get_by_role("columnheader", name="Timer")).to_have_attribute("aria-sort", "ascending")
        expect(view.get_by_role("button", name="Timer")).to_be_focused()

        page.locator("app-header-dark-mode-toggle button").click()
        page.get_by_role("menuitem", name="Dark").click()
        expect(view.locator("html")).to_have_attribute("data-theme", "dark")
    expect(view.locator(".banner")).to_contain_text("server does not answer")
    with serving() as start:
        start(command, port)
        expect(view.locator(".banner")).to_be_hidden()


def test_the_tab_serves_nothing_outside_the_log_folder(tensorboard, demo):
    address = tensorboard("log")
    assert json.loads(get(f"{address}/data/plugin/step_profiler/listing"))["folders"] == []
    os.makedirs("log/linked")
    os.symlink(traces(demo[0])[0], "log/linked/rank0.pt.trace.json.gz")
    os.symlink(demo[0], "log/folder")
    write_job("outside"), write_job("log/own")
    assert load("log/linked/rank0.pt.trace.json.gz")
    listed = wait_for(lambda: json.loads(get(f"{address}/data/plugin/step_profiler/listing"))["folders"])
    assert [folder["name"] for folder in listed] == ["own"]
    for folder in ("linked", "folder", "../outside", Path("outside").absolute()):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(f"{address}/data/plugin/step_profiler/trace?folder={folder}&rank=0")


def tour_and_download(page, view, trace):
    expect(view.get_by_text("Rank 1 holds back the others")).to_be_visible()
    for tab in TABS:
        show(view, tab)
    show(view, "Timeline")
    timeline_of(view)
    with page.expect_download() as download:
        view.get_by_role("button", name="Download the trace").click()
    assert Path(download.value.path()).read_bytes() == Path(trace).read_bytes()


def test_a_log_folder_on_object_storage(page, bucket):
    def upload(folder):
        python(
            "-c", f"import fsspec; fsspec.filesystem('s3').put('{folder}', 's3://bucket/log/{folder}', recursive=True)"
        )

    upload(write_job("a"))
    with serving() as start:
        server = start(["-m", "profiler", "view", "s3://bucket/log", "--port", 0], stdout=subprocess.PIPE)
        view = open_tab(page, server.stdout.readline().replace("localhost", "127.0.0.1").partition("/#")[0])
        tour_and_download(page, view, "a/rank1.pt.trace.json")
        upload(write_job("b", slow=0))
        choose(view, "Capture", "b")
        show(view, "Overview")
        expect(view.get_by_text("Rank 0 holds back the others")).to_be_visible()


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
def test_behind_a_reverse_proxy_under_a_prefix(page, tensorboard):
    board, port = tensorboard(write_job("log/a").parent), free_port()
    folders = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    Path("nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {folders}
          server {{ listen 127.0.0.1:{port}; location /team/board/ {{ proxy_pass {board}/; }} }} }}"""
    )
    with subprocess.Popen([NGINX, "-p", os.getcwd(), "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            wait_for(lambda: is_listening(port))
            view = open_tab(page, f"http://127.0.0.1:{port}/team/board")
            tour_and_download(page, view, "log/a/rank1.pt.trace.json")
            expect(page).to_have_url(re.compile(r"/team/board/.*#step_profiler.*tab=Timeline"))
            page.reload()
            is_open(view, "Timeline")
        finally:
            proxy.terminate()
