"""Ends in each way, before, inside and after the window, each time in a fork of its own: ends.py MODE

It prints the exit statuses, and whether the script's open file was flushed. Each fork writes to a folder of its name.
"""

import json
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

import torch


def raise_error(kind):
    raise kind("gave up")


def exit_later():
    threading.Thread(target=lambda: (threading.main_thread().join(), print("the thread went on"))).start()


ENDINGS = {
    "return": lambda: None,
    "exit_0": lambda: sys.exit(0),
    "exit_3": lambda: sys.exit(3),
    "raise_exit": lambda: raise_error(SystemExit),
    "exception": lambda: raise_error(ValueError),
    "interrupt": lambda: signal.raise_signal(signal.SIGINT),
    "sigterm": lambda: (signal.raise_signal(signal.SIGTERM), threading.Event().wait()),
    "os_exit": lambda: os._exit(4),
    "thread_outlives": exit_later,
}


def train(mode, ending, last_step):
    log = open("log", "w")  # noqa: SIM115
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if mode == "attach":
        from profiler import Profiler

        window = {"start_step": 2, "end_step": 4, "analyse_flag": False}
        prof = Profiler({"monitor": {"enable": True}, "static_param": window}).start()
    for step in range(last_step):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        log.write(f"{step}")
        if mode == "attach":
            prof.step()
    ENDINGS[ending]()


if len(sys.argv) > 2:
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
else:
    torch.optim.SGD([torch.ones(1)])  # Its first use imports much.
    outcomes = {}
    for ending in ENDINGS:
        for last_step in (1, 3, 5):
            folder = Path(f"{sys.argv[1]}/{ending}-{last_step}")
            folder.mkdir(parents=True)
            if not (child := os.fork()):
                os.chdir(folder)
                arguments = [sys.argv[1], ending, str(last_step)]
                if sys.argv[1] != "run":
                    sys.argv[1:] = arguments
                    runpy.run_path(__file__, run_name="__main__")
                    sys.exit()
                from profiler.cli.main import main

                Path("config.yaml").write_text(
                    "monitor: {enable: true}\nstatic_param: {start_step: 2, end_step: 4, analyse_flag: false}"
                )
                main(["run", "-c", "config.yaml", __file__, *arguments])
                sys.exit()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            outcomes[folder.name] = (status, (folder / "log").read_text())
    print(json.dumps(outcomes))
