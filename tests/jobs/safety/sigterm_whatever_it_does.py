"""Forks that get SIGTERM, or must not. Prints each one's exit status. Each writes into a folder of its name."""

import asyncio
import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from common import loop, make, wait_until_settled, work

import profiler
from profiler.capture.private import sigterm
from profiler.capture.private.signals import python_handler, swap_action

libc_with_gil = ctypes.PyDLL(None)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM), time.sleep(60)


def terminate_and_hold_the_gil():
    """In one call, so that no Python runs in between."""
    sigterm.TIMER_SECONDS = 0.2
    make(0, 5).start()
    script = "kill $PPID; while grep -qs '^State:.[^Z]' /proc/$PPID/status; do sleep 0.1; done"
    libc_with_gil.system(script.encode())


def beside_asyncio():
    async def listen():
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, print)

    asyncio.new_event_loop().run_until_complete(listen())
    terminate_and_hold_the_gil()


def off_the_main_thread():
    (thread := threading.Thread(target=terminate_and_hold_the_gil)).start(), thread.join()


def log_is_stalled():
    sigterm.TIMER_SECONDS = 0.2
    os.dup2(os.pipe()[1], 2), os.set_blocking(2, False), os.write(2, bytes(1 << 20)), os.set_blocking(2, True)
    loop(make(0, 5).start(), 2), work(), terminate()


def twice():
    prof, disable = make(0, 5).start(), torch.autograd.profiler._disable_profiler
    torch.autograd.profiler._disable_profiler = lambda: (signal.raise_signal(signal.SIGTERM), disable())[1]
    loop(prof, 2), work(), terminate()


def second_profiler():
    with make(top={"profile_type": "dynamic", "monitor": {"enable": True}}, save_path="always"), make(0, 5) as prof:
        loop(prof, 2), work(), terminate()


def record():
    with profiler.record("out"):
        work(), terminate()


def removes_our_handler():
    sigterm.TIMER_SECONDS = 0
    with make(0, 5) as prof:
        signal.signal(signal.SIGTERM, signal.SIG_DFL), libc_with_gil.usleep(400_000), loop(prof, 5)


def faulthandler_with(register_first, chain):
    def scenario():
        def register():
            faulthandler.register(signal.SIGTERM, os.open("stacks", os.O_WRONLY | os.O_CREAT), chain=chain)

        register_first and register()
        with make(0, 2, top={"monitor": {"enable": True}}) as prof:
            register_first or register()
            loop(prof, 4)
        assert python_handler(signal.SIGTERM) == 0 and not callable(python_handler(signal.SIGTERM))
        libc_with_gil["raise"](signal.SIGTERM)
        assert not chain and "scenario" in Path("stacks").read_text()

    scenario.__name__ = f"faulthandler {'before' if register_first else 'inside'}{' chained' * chain}"
    return scenario


def no_window():
    def handlers():
        signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
        return [(python_handler(one), swap_action(one).handler) for one in signal.valid_signals()], wakeup

    before = handlers()
    with make(2, 4, top={"monitor": {"enable": True}}) as prof:
        assert handlers() == before
        loop(prof, 3)
        assert handlers() != before
        loop(prof, 1), wait_until_settled(prof)
        assert not swap_action(signal.SIGTERM).handler
        loop(prof, 1)
        assert handlers() == before


scenarios = [terminate_and_hold_the_gil, beside_asyncio, off_the_main_thread, twice, second_profiler, record]
scenarios += [log_is_stalled, removes_our_handler, no_window, faulthandler_with(True, False)]
scenarios += [faulthandler_with(False, False), faulthandler_with(False, True)]
statuses = {}
for scenario in scenarios:
    if not (pid := os.fork()):
        os.mkdir(scenario.__name__), os.chdir(scenario.__name__), scenario(), sys.exit()
    statuses[scenario.__name__] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
print(json.dumps(statuses))
