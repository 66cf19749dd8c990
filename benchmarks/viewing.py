"""Our tab beside torch-tb-profiler, and the single file with a million events. Needs Chromium."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.big_traces import repeat_trace
from benchmarks.scoring import exit_status, score, whole_process
from benchmarks.workload import write_trace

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


def main(folder, page):
    (folder / "log").mkdir()
    trace = write_trace(folder / "log" / "w.pt.trace.json", steps=10)
    theirs, ours = (
        median(theirs_loaded(trace.parent) for _ in range(3)),
        median(ours_shown(page, trace.parent) for _ in range(3)),
    )
    score(
        "100 MB: first view, times sooner than theirs is loaded",
        theirs / ours,
        f"{ours:.2f} s against {theirs:.1f} s",
        at_least=5,
    )

    report = folder / "report.html"
    whole_process("-m", "profiler", "report", repeat_trace(trace, folder / "big" / "w.pt.trace.json", 5), "-o", report)
    page.goto(report.as_uri())
    events = page.get_by_text(" events").inner_text().split(" · ")[1]
    score("the single file, MB", report.stat().st_size / 1e6, events, at_most=15)
    page.get_by_role("tab", name="Timeline").click()
    page.get_by_text("Showing").wait_for()
    frames = page.evaluate(FRAME_TIMES)
    score(
        "timeline: 95th percentile frame, of a 60 Hz frame",
        frames[len(frames) * 95 // 100] / 16.7,
        f"median {median(frames):.1f} ms, without a GPU",
        at_most=2,
    )


if __name__ == "__main__":
    if not (chromium := shutil.which("chromium")):
        sys.exit("This benchmark needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        main(Path(scratch), browser.new_page(viewport={"width": 1400, "height": 900}))
    sys.exit(exit_status())
