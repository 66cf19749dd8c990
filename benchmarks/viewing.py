"""Our tab beside torch-tb-profiler, and the single file with a million events. It needs Chromium."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from statistics import median

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.big_traces import repeat_trace
from benchmarks.running.figures import Median
from benchmarks.timing import whole_process
from benchmarks.workload import write_trace

MINUTES = 5
KINDS = {"first view": 3, "single file": 1}
FIGURES = [
    Median("seconds", "Our tab's first view of a 100 MB trace", unit=" s"),
    Median("sooner", "Times sooner than torch-tb-profiler's server has loaded it", at_least=5),
    Median("megabytes", "The single file for 1.2 million events, with a thinned timeline", at_most=15, unit=" MB"),
    Median("frame", "A frame of that timeline while zooming and panning, without a GPU", unit=" ms"),
    Median("slow frame", "The same at the 95th percentile", at_most=33.3, unit=" ms"),
]
# TensorBoard with one plugin, so that neither's work delays the other.
SERVER = """
import importlib, sys
from tensorboard import program
from tensorboard.plugins.core.core_plugin import CorePluginLoader
board = program.TensorBoard(plugins=[CorePluginLoader(), getattr(importlib.import_module(sys.argv[1]), sys.argv[2])])
board.configure(argv=["tensorboard"], logdir=sys.argv[3], host="127.0.0.1", port=int(sys.argv[4]), load_fast="false")
board.main()
"""
FRAME_TIMES = """async () => {
  const canvas = document.querySelector("canvas.timeline"), times = [];
  for (const key of [..."+".repeat(25), ..."d".repeat(30), ..."-".repeat(25)]) {
    const began = performance.now();
    canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
    await new Promise(requestAnimationFrame);
    times.push(performance.now() - began);
  }
  return times.sort((a, b) => a - b);
}"""


@contextlib.contextmanager
def tensorboard(module, plugin, logdir):
    """Yields the address as soon as the server listens. The clock starts there for both."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    process = psutil.Popen(
        [sys.executable, "-c", SERVER, module, plugin, str(logdir), str(port)], stderr=subprocess.DEVNULL
    )
    try:
        while not [link for link in process.net_connections() if link.status == "LISTEN"]:
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}"
    finally:
        for member in [*process.children(recursive=True), process]:
            member.kill()
        process.wait()


def theirs_loaded(logdir):
    with tensorboard("torch_tb_profiler.plugin", "TorchProfilerPlugin", logdir) as address:
        began = time.perf_counter()
        while (runs := json.load(urllib.request.urlopen(f"{address}/data/plugin/pytorch_profiler/runs")))[
            "loading"
        ] or not runs["runs"]:
            time.sleep(0.1)
        return time.perf_counter() - began


def ours_shown(page, logdir):
    with tensorboard("profiler.report.tensorboard_tab", "StepProfilerPlugin", logdir) as address:
        began = time.perf_counter()
        page.goto(f"{address}/#step_profiler")
        page.frame_locator("iframe[src*='step_profiler']").get_by_text("Where the mean recorded step went").wait_for()
        elapsed = time.perf_counter() - began
        page.goto("about:blank")
        return elapsed


def first_view(page, trace):
    theirs = theirs_loaded(trace.parent)
    ours = ours_shown(page, trace.parent)
    return {"seconds": ours, "sooner": theirs / ours}


def single_file(page, trace, folder):
    report = folder / "report.html"
    whole_process("-m", "profiler", "report", repeat_trace(trace, folder / "big" / "w.pt.trace.json", 5), "-o", report)
    page.goto(report.as_uri())
    page.get_by_role("tab", name="Timeline").click()
    page.get_by_text("Showing").wait_for()
    frames = page.evaluate(FRAME_TIMES)
    slow_frame = frames[len(frames) * 95 // 100]
    return {"megabytes": report.stat().st_size / 1e6, "frame": median(frames), "slow frame": slow_frame}


def trial(kind, _seed, folder):
    if not (chromium := shutil.which("chromium")):
        raise RuntimeError("This benchmark needs chromium on PATH.")
    (folder / "log").mkdir()
    trace = write_trace(folder / "log" / "w.pt.trace.json", steps=10)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        return first_view(page, trace) if kind == "first view" else single_file(page, trace, folder)
