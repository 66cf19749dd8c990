"""Pick the recorder that the config's `engine` key asks for."""

from profiler.capture.recorders.base import Recorder
from profiler.capture.recorders.kineto import KinetoRecorder
from profiler.capture.recorders.npu import NpuRecorder, npu_is_present
from profiler.capture.recorders.nsight import NsightRecorder


def choose_recorder(name: str) -> Recorder:
    if name == "nsight":
        return NsightRecorder()
    if name == "npu" or (name == "auto" and npu_is_present()):
        return NpuRecorder()
    return KinetoRecorder()
