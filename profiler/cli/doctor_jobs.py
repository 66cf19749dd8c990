"""The doctor's jobs, each in a process of its own: python -m profiler.doctor.jobs NAME DEVICE FOLDER

Each prints what it measured, as JSON on its last line.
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

WINDOWS = (range(3, 8), range(13, 18))
_WIDTH, _COPIED_ELEMENTS = 768, 1 << 25
_STEP_SECONDS, _PACE_SECONDS, _MONITORED_STEPS = 0.04, 3.0, 80


class Training:
    """Large matmuls, repeated until a step takes about that long on this device. It has nothing to find."""

    def __init__(self, device: Any, step_seconds: float = _STEP_SECONDS) -> None:
        width = 512 if device.type == "cpu" else 8192
        self.dtype = _fastest_dtype(device)
        self.wait = synchronizer(device) or (lambda: None)
        layers = [torch.nn.Linear(width, width, device=device, dtype=self.dtype) for _ in range(2)]
        self._model = torch.nn.Sequential(*layers)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 1e-6)
        self._batch = torch.randn(width, width, device=device, dtype=self.dtype)
        self._repeats = 1
        self._repeats = max(round(step_seconds / self.seconds(self.step)), 1)

    def step(self) -> None:
        for _ in range(self._repeats):
            self._model(self._batch).mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.wait()

    @staticmethod
    def seconds(action: Callable[[], object], times: int = 7) -> float:
        lengths = []
        for _ in range(times):
            began = time.perf_counter()
            action()
            lengths.append(time.perf_counter() - began)
        return median(lengths)


def _fastest_dtype(device: Any) -> Any:
    """In fp32, an accelerator's slow matmuls would be a finding of their own, and outrank a planted fault."""
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def machine(device: Any, _folder: str) -> dict[str, Any]:
    builds = {name: getattr(torch.version, name, None) for name in ("cuda", "hip")}
    settings = {name: value for name, value in os.environ.items() if "CUPTI" in name or name.startswith("KINETO_")}
    return {"device": str(device), **describe_machine(device), **builds, "settings": settings}


def captures(device: Any, folder: str) -> dict[str, Any]:
    """Two windows, since a second one is where a tracing library that was detached fails."""
    training, (first, second) = Training(device), WINDOWS
    window = {"save_path": folder, "start_step": first.start, "end_step": first.stop, "repeat": 2}
    launches_before, lengths, pauses = _cost_of_launches(device, training.wait), [], []
    with Profiler({"static_param": {**window, "every": second.start - first.start}}) as prof:
        for _ in range(second.stop):
            lengths.append(_timed_by_device(device, training.step))
            pauses.append(Training.seconds(prof.step, times=1))
    return {
        "captures": [vars(capture) for capture in prof.captures],
        "step_seconds": [sum(lengths[step] for step in steps) / len(steps) for steps in WINDOWS],
        "pause_seconds": max(pauses[steps.stop - 1] for steps in WINDOWS),
        "pace_after": _cost_of_launches(device, training.wait) / launches_before,
    }


def fault(device: Any, folder: str) -> dict[str, Any]:
    """The loader takes twice as long as the rest of the step."""
    training = Training(device)
    delay = 2 * training.seconds(training.step)

    class SlowData(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[int]:
            for number in range(WINDOWS[0].stop):
                time.sleep(delay)
                yield number

    window = {"save_path": folder, "start_step": WINDOWS[0].start, "end_step": WINDOWS[0].stop}
    with Profiler({"static_param": window}) as prof:
        for _ in torch.utils.data.DataLoader(SlowData()):
            training.step()
            prof.step()
    return {"delay_seconds": delay}


def monitor(device: Any, folder: str) -> dict[str, Any]:
    """The host runs ahead of the device, and stalls once."""
    training = Training(device)
    wait, training.wait = training.wait, lambda: None
    config = {"profile_type": "dynamic", "monitor": {"enable": True, "max_captures": 0}}
    with Profiler({**config, "static_param": {"save_path": folder}}) as prof:
        began = time.perf_counter()
        for step in range(_MONITORED_STEPS + 5):
            training.step()
            if step == _MONITORED_STEPS - 1:
                wait()
                seconds = (time.perf_counter() - began) / _MONITORED_STEPS
                _stall(10 * seconds + 1)
            prof.step()
        wait()
    return {"step_seconds": seconds}


def _stall(seconds: float) -> None:
    time.sleep(seconds)


def rates(_device: Any, _folder: str) -> dict[str, Any]:
    """Of the CPU, whatever the device. The best of several tries is the nearest to what it can do."""

    def best(amount: float, action: Callable[[], object]) -> float:
        return amount / min(Training.seconds(action, times=1) for _ in range(6))

    measured, source, target = {}, torch.ones(_COPIED_ELEMENTS), torch.ones(_COPIED_ELEMENTS)
    for name, threads in (("one_thread", 1), ("all_threads", len(os.sched_getaffinity(0)))):
        torch.set_num_threads(threads)
        matrices = {"fp32": torch.rand(_WIDTH, _WIDTH), "16-bit": torch.rand(_WIDTH, _WIDTH).bfloat16()}
        flops = {kind: best(2 * _WIDTH**3, functools.partial(torch.mm, one, one)) for kind, one in matrices.items()}
        # Torch's convolutions use another library than its matmuls do, which can be twice as fast.
        image, weight = torch.rand(8, 128, 32, 32), torch.rand(128, 128, 3, 3)
        convolve = functools.partial(torch.nn.functional.conv2d, image, weight, padding=1)
        flops["fp32"] = max(flops["fp32"], best(2 * 8 * 32 * 32 * weight.numel(), convolve))
        measured[name] = {
            "flops_per_second": flops,
            "bytes_per_second": best(3 * source.nbytes, lambda: target.add_(source)),
        }
    return measured


def _timed_by_device(device: Any, step: Callable[[], None]) -> float:
    module = getattr(torch, device.type)
    if device.type == "cpu" or not hasattr(module, "Event"):
        return Training.seconds(step, times=1)
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _cost_of_launches(device: Any, wait: Callable[[], None]) -> float:
    """Tiny operators, which tracing slows most, over plain Python, which shows how fast the core is just now."""
    tiny, ratios, until = torch.ones(4, device=device), [], time.perf_counter() + _PACE_SECONDS
    while time.perf_counter() < until:
        launches = Training.seconds(lambda: [tiny.neg() for _ in range(200)], times=1)
        wait()
        ratios.append(launches / Training.seconds(lambda: [str(number).split("0") for number in range(2000)], times=1))
    return median(ratios)


def _choose_device(name: str) -> Any:
    npu_is_present()  # This imports torch_npu, without which torch does not know the device.
    device = require_device(name or next((kind for kind, _ in available_accelerators(torch)), "cpu"))
    if device.type == "cpu":
        torch.set_num_threads(1)
    elif device.index is not None:
        getattr(torch, device.type).set_device(device.index)
    return device


if __name__ == "__main__":
    job = {"machine": machine, "captures": captures, "fault": fault, "monitor": monitor, "rates": rates}[sys.argv[1]]
    try:
        print(json.dumps(job(_choose_device(sys.argv[2]), sys.argv[3])))
    except ProfilerError as error:
        sys.exit(str(error))
