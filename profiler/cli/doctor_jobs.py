"""The jobs of `profiler doctor`, each for a process of its own: python -m profiler.cli.doctor_jobs NAME DEVICE FOLDER

Each job takes the device and a folder for its traces. It prints what it measured, as JSON on its last line.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from profiler.bench.measuring import describe_machine, require_device, synchronizer
from profiler.capture.profiler import Profiler
from profiler.capture.recorders.npu import npu_is_present
from profiler.common.accelerators import available_accelerators
from profiler.common.errors import ProfilerError

# The steps that are captured.
WINDOWS = (range(3, 8), range(13, 18))

# The model that is trained: square layers, with a batch of as many rows.
_LAYERS = 2
_CPU_WIDTH = 512
_ACCELERATOR_WIDTH = 8192
_LEARNING_RATE = 1e-6
_STEP_SECONDS = 0.04
# A step's length is the median of this many.
_TIMED_STEPS = 7

# The `fault` job's loader takes this many times as long as the rest of the step.
_LOADER_DELAY_IN_STEPS = 2

# The `monitor` job times this many steps, stalls for so many steps and seconds together, and takes a few more steps.
_MONITORED_STEPS = 80
_STALL_IN_STEPS = 10
_STALL_EXTRA_SECONDS = 1
_STEPS_AFTER_STALL = 5

# The cost of launches is measured for this long, in rounds of so many operators and so many turns of a Python loop.
_LAUNCH_COST_SECONDS = 3.0
_OPERATORS_PER_ROUND = 200
_PYTHON_TURNS_PER_ROUND = 2000
_TINY_ELEMENTS = 4

# The `rates` job takes the best of this many tries, which is the nearest to what the CPU can do.
_RATE_TRIES = 6
_MATRIX_WIDTH = 768
_IMAGE_BATCH = 8
_IMAGE_CHANNELS = 128
_IMAGE_SIDE = 32
_KERNEL_SIDE = 3
_ADDED_ELEMENTS = 1 << 25
_FLOPS_PER_MULTIPLY_ADD = 2
# An addition in place reads two tensors and writes one.
_TENSORS_MOVED_PER_ADD = 3


class Training:
    """A training step with nothing to find: large matmuls, repeated until it takes about `step_seconds`."""

    def __init__(self, device: torch.device, step_seconds: float = _STEP_SECONDS) -> None:
        width = _CPU_WIDTH if device.type == "cpu" else _ACCELERATOR_WIDTH
        self.dtype = _fastest_dtype(device)
        self.wait = synchronizer(device) or _do_nothing
        """Waits for the device. Each step ends with it."""
        layers = [torch.nn.Linear(width, width, device=device, dtype=self.dtype) for _ in range(_LAYERS)]
        self._model = torch.nn.Sequential(*layers)
        self._optimizer = torch.optim.SGD(self._model.parameters(), _LEARNING_RATE)
        self._batch = torch.randn(width, width, device=device, dtype=self.dtype)
        # A step of one pass is timed first, to learn how many passes fit.
        self._repeats = 1
        self._repeats = max(round(step_seconds / self.seconds(self.step)), 1)

    def step(self) -> None:
        for _ in range(self._repeats):
            self._model(self._batch).mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.wait()

    @staticmethod
    def seconds(action: Callable[[], object], times: int = _TIMED_STEPS) -> float:
        """Call `action` that many times, and return its median time."""
        return median([_time_call(action) for _ in range(times)])


def machine(device: torch.device, _folder: str) -> dict[str, Any]:
    """Describe the hardware, the build of torch, and the environment variables that affect tracing."""
    builds = {name: getattr(torch.version, name, None) for name in ("cuda", "hip")}
    settings = {name: value for name, value in os.environ.items() if "CUPTI" in name or name.startswith("KINETO_")}
    return {"device": str(device), **describe_machine(device), **builds, "settings": settings}


def captures(device: torch.device, folder: str) -> dict[str, Any]:
    """Capture two windows, since a second one is where a tracing library that was detached fails."""
    training = Training(device)
    first, second = WINDOWS
    static_param = {
        "save_path": folder,
        "start_step": first.start,
        "end_step": first.stop,
        "repeat": len(WINDOWS),
        "every": second.start - first.start,
    }
    launch_cost_before = _cost_of_launches(device, training.wait)
    step_seconds = []
    pause_seconds = []
    with Profiler({"static_param": static_param}) as prof:
        for _ in range(second.stop):
            step_seconds.append(_time_on_device(device, training.step))
            pause_seconds.append(_time_call(prof.step))
    return {
        "captures": [vars(capture) for capture in prof.captures],
        "step_seconds": [sum(step_seconds[window.start : window.stop]) / len(window) for window in WINDOWS],
        "pause_seconds": max(pause_seconds[window.stop - 1] for window in WINDOWS),
        "pace_after": _cost_of_launches(device, training.wait) / launch_cost_before,
    }


def fault(device: torch.device, folder: str) -> dict[str, Any]:
    """Capture a job whose data loader is slow by a known delay."""
    training = Training(device)
    delay_seconds = _LOADER_DELAY_IN_STEPS * training.seconds(training.step)
    window = WINDOWS[0]

    class SlowData(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[int]:
            for number in range(window.stop):
                time.sleep(delay_seconds)
                yield number

    static_param = {"save_path": folder, "start_step": window.start, "end_step": window.stop}
    with Profiler({"static_param": static_param}) as prof:
        for _ in torch.utils.data.DataLoader(SlowData()):
            training.step()
            prof.step()
    return {"delay_seconds": delay_seconds}


def monitor(device: torch.device, folder: str) -> dict[str, Any]:
    """Monitor a job in which the host runs ahead of the device, and stalls once."""
    training = Training(device)
    wait = training.wait
    training.wait = _do_nothing
    config = {
        "profile_type": "dynamic",
        "monitor": {"enable": True, "max_captures": 0},
        "static_param": {"save_path": folder},
    }
    with Profiler(config) as prof:
        began = time.perf_counter()
        for step in range(_MONITORED_STEPS + _STEPS_AFTER_STALL):
            training.step()
            if step == _MONITORED_STEPS - 1:
                wait()
                step_seconds = (time.perf_counter() - began) / _MONITORED_STEPS
                _stall(_STALL_IN_STEPS * step_seconds + _STALL_EXTRA_SECONDS)
            prof.step()
        wait()
    return {"step_seconds": step_seconds}


def rates(_device: torch.device, _folder: str) -> dict[str, Any]:
    """Measure the FLOP/s and the memory bandwidth of the CPU, whatever the device is."""
    source = torch.ones(_ADDED_ELEMENTS)
    target = torch.ones(_ADDED_ELEMENTS)
    thread_counts = {"one_thread": 1, "all_threads": len(os.sched_getaffinity(0))}
    measured = {}
    for name, threads in thread_counts.items():
        torch.set_num_threads(threads)
        flops = {"fp32": _matmul_flops(torch.float32), "16-bit": _matmul_flops(torch.bfloat16)}
        # Torch's convolutions use another library than its matmuls do, which can be twice as fast.
        flops["fp32"] = max(flops["fp32"], _convolution_flops())
        bandwidth = _best_rate(_TENSORS_MOVED_PER_ADD * source.nbytes, lambda: target.add_(source))
        measured[name] = {"flops_per_second": flops, "bytes_per_second": bandwidth}
    return measured


def main(job_name: str, device_name: str, folder: str) -> None:
    jobs = {"machine": machine, "captures": captures, "fault": fault, "monitor": monitor, "rates": rates}
    job = jobs[job_name]
    try:
        measured = job(_choose_device(device_name), folder)
    except ProfilerError as error:
        sys.exit(str(error))
    print(json.dumps(measured))


def _choose_device(name: str) -> torch.device:
    """Return the named device, or else the accelerator, or else the CPU, and make it ready for the jobs."""
    npu_is_present()  # This imports torch_npu, without which torch does not know the device.
    if not name:
        name = next((kind for kind, _ in available_accelerators(torch)), "cpu")
    device = require_device(name)
    if device.type == "cpu":
        torch.set_num_threads(1)
    elif device.index is not None:
        getattr(torch, device.type).set_device(device.index)
    return device


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype to train in. An accelerator's slow fp32 matmuls would be a finding, above a planted fault."""
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def _do_nothing() -> None:
    pass


def _stall(seconds: float) -> None:
    """Sleep. The doctor looks for this function's name among the monitor's slow steps."""
    time.sleep(seconds)


def _time_call(action: Callable[[], object]) -> float:
    """Return the seconds that one call takes by the host's clock."""
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _time_on_device(device: torch.device, step: Callable[[], None]) -> float:
    """Return the seconds that one step takes by the device's events, or by the host's clock if it has none."""
    module = getattr(torch, device.type)
    if device.type == "cpu" or not hasattr(module, "Event"):
        return _time_call(step)
    start = module.Event(enable_timing=True)
    end = module.Event(enable_timing=True)
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _cost_of_launches(device: torch.device, wait: Callable[[], None]) -> float:
    """Return the time of tiny operators over that of plain Python.

    Tracing slows tiny operators most, and the plain Python shows how fast the core is just now.
    """
    tiny = torch.ones(_TINY_ELEMENTS, device=device)
    ratios = []
    deadline = time.perf_counter() + _LAUNCH_COST_SECONDS
    while time.perf_counter() < deadline:
        operator_seconds = _time_call(lambda: [tiny.neg() for _ in range(_OPERATORS_PER_ROUND)])
        wait()
        python_seconds = _time_call(lambda: [str(number).split("0") for number in range(_PYTHON_TURNS_PER_ROUND)])
        ratios.append(operator_seconds / python_seconds)
    return median(ratios)


def _matmul_flops(dtype: torch.dtype) -> float:
    matrix = torch.rand(_MATRIX_WIDTH, _MATRIX_WIDTH).to(dtype)
    return _best_rate(_FLOPS_PER_MULTIPLY_ADD * _MATRIX_WIDTH**3, functools.partial(torch.mm, matrix, matrix))


def _convolution_flops() -> float:
    images = torch.rand(_IMAGE_BATCH, _IMAGE_CHANNELS, _IMAGE_SIDE, _IMAGE_SIDE)
    weight = torch.rand(_IMAGE_CHANNELS, _IMAGE_CHANNELS, _KERNEL_SIDE, _KERNEL_SIDE)
    convolve = functools.partial(torch.nn.functional.conv2d, images, weight, padding=1)
    pixels = _IMAGE_BATCH * _IMAGE_SIDE**2
    return _best_rate(_FLOPS_PER_MULTIPLY_ADD * pixels * weight.numel(), convolve)


def _best_rate(amount: float, action: Callable[[], object]) -> float:
    """Return the `amount` of work that `action` does, per second of its fastest try."""
    return amount / min(_time_call(action) for _ in range(_RATE_TRIES))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3])
