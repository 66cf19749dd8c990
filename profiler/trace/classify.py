"""What an event is. Other modules ask here, and match no vendor's name or category to find out.

The job imports this too, so it uses the standard library alone.
"""

import re
from enum import IntEnum


class Kind(IntEnum):
    IGNORED = 0
    OPERATOR = 1
    ANNOTATION = 2
    STEP = 3
    RUNTIME = 4
    KERNEL = 5
    COPY = 6
    PYTHON = 7
    GC = 8
    DEVICE_NOTE = 9


_KINDS = {
    "": Kind.OPERATOR,
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "node": Kind.OPERATOR,  # ONNX Runtime's own traces.
    "user_annotation": Kind.ANNOTATION,
    "cuda_runtime": Kind.RUNTIME,
    "cuda_driver": Kind.RUNTIME,
    "runtime": Kind.RUNTIME,
    "xpu_runtime": Kind.RUNTIME,
    "mtia_runtime": Kind.RUNTIME,
    "privateuse1_runtime": Kind.RUNTIME,
    "privateuse1_driver": Kind.RUNTIME,
    "kernel": Kind.KERNEL,
    "gpu_memcpy": Kind.COPY,
    "gpu_memset": Kind.COPY,
    "memcpy": Kind.COPY,
    "memset": Kind.COPY,
    "python_function": Kind.PYTHON,
    "python": Kind.PYTHON,
    "python_gc": Kind.GC,
    "gpu_user_annotation": Kind.DEVICE_NOTE,
    "cuda_sync": Kind.DEVICE_NOTE,
}


def kind_of_category(category: str | None) -> Kind:
    return _KINDS.get((category or "").lower(), Kind.IGNORED)


# Names that we write ourselves.
STEP_PREFIX = "ProfilerStep#"
TIMED_LOADER = "Profiler.timed"
GC_CATEGORY = "python_gc"

# Steps and their phases.
LOADER_PREFIX = "enumerate(DataLoader)"
MODULE_PREFIX = "nn.Module: "
is_step_mark = re.compile(rf"{STEP_PREFIX}\d{{1,15}}").fullmatch
is_data_wait = re.compile(
    r"enumerate\(Data(Loader|Pipe)\)|Profiler\.timed$|(## )?(data(_?load(er|ing)?)?|load_batch|wait_for_batch)( ##)?$",
    re.IGNORECASE,
).match
is_forward_range = re.compile(r"(## )?forward( ##)?$|(Distributed|FullySharded)DataParallel\.forward", re.I).match
is_backward = re.compile(r"autograd::engine::evaluate_function|\w+Backward\d*$|(?i:(## )?backward( ##)?$)").match
is_optimizer = re.compile(r"Optimizer\.|(## )?optimizer( ##)?$", re.IGNORECASE).match
is_module_call = re.compile(re.escape(MODULE_PREFIX)).match
# Old traces call every host range an operator, and we publish the DataLoader's as one.
is_range = re.compile(r"enumerate\(DataLoader\)|Optimizer\.|nccl:|gloo:|DistributedDataParallel\.|## ").match

# Communication.
is_communication_kernel = re.compile(r"(void )?(\w+::)?[nr]ccl|msccl", re.IGNORECASE).match
is_host_collective = re.compile(r"(gloo|mpi|ucc):").match
is_backend_range = re.compile(r"(nccl|gloo|mpi|ucc):").match
is_collective_call = re.compile(r"_?c10d|record_param_comms").match
is_point_to_point = re.compile(r"(send|recv|recv_?any_?source)$", re.IGNORECASE).match

# Operators.
ALLOCATION = "[memory]"
is_tensor_operator = re.compile(r"aten::").match
is_convolution = re.compile(r"aten::convolution(_backward)?$").match
is_copy_operator = re.compile(r"aten::(copy_|clone|contiguous|to|_to_copy|reshape|cat|stack)$").match
is_read_back = re.compile(r"aten::(item|_local_scalar_dense|is_nonzero|nonzero|equal)$").match
is_frame_compilation = re.compile(r"_compile\.(<locals>\.)?compile_inner( \(dynamo_timed\))?$").match

# Calls into the device's runtime.
is_blocking_call = re.compile(
    r"(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|(cuda|hip)Memcpy(WithStream|DtoH)?$"
).match
is_copy_call = re.compile(r"(cuda|hip)Memcpy").match

# Searches a raw export, which the job cannot afford to parse.
finds_work_in_export = re.compile(
    rb'"cat": "(cpu_op|kernel|gpu_mem)|"user_annotation",\s*"name": "(?!ProfilerStep#|enumerate\(|Profiler\.timed)'
).search


def step_number(mark: str) -> int:
    return int(mark.removeprefix(STEP_PREFIX))


def is_compilation(name: str) -> bool:
    return name.endswith("(dynamo_timed)") or bool(is_frame_compilation(name))


def is_communication(name: str) -> bool:
    """Any part of a collective: the call, the backend's range or the kernel."""
    return bool(is_collective_call(name) or is_backend_range(name) or is_communication_kernel(name))


def is_dispatch_only(name: str) -> bool:
    """An operator that computes nothing itself. With nothing inside it, it is waiting."""
    return name.startswith("autograd::engine") or bool(is_collective_call(name))


def is_on_training_thread(name: str) -> bool:
    """Only the program's own threads have these events. A backend's helper threads never do."""
    return name.startswith((STEP_PREFIX, "c10d::", "Optimizer."))


def collective_in_name(name: str) -> str:
    """`all_reduce` from `gloo:all_reduce`, and `AllReduce` from `ncclDevKernel_AllReduce_Sum_f32`."""
    return name.partition(":")[2] if is_backend_range(name) else re.sub(r"^\w*?Kernel_([A-Za-z]+).*", r"\1", name)
