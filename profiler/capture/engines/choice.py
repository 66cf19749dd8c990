"""Pick the engine that a config asks for."""

from profiler.capture.engines.base import Engine
from profiler.capture.engines.kineto import KinetoEngine
from profiler.capture.engines.npu import NpuEngine, npu_is_present
from profiler.capture.engines.nsight import NsightEngine


def choose_engine(name: str) -> Engine:
    if name == "nsight":
        return NsightEngine()
    if name == "npu" or (name == "auto" and npu_is_present()):
        return NpuEngine()
    return KinetoEngine()
