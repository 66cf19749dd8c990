"""What an event is. Other modules ask here or in work_kinds.py, and match no vendor's name or category to find out.

The job imports this too, so it uses the standard library alone.
"""

import functools
import re
from collections.abc import Callable
from enum import IntEnum

NameTest = Callable[[str], object]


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
    # These two never reach a table: one becomes a kernel, and the other is left out with a warning.
    COLLECTIVE = 10
    UNKNOWN = 11


_KINDS = {
    "": Kind.OPERATOR,
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "node": Kind.OPERATOR,  # ONNX Runtime's own traces.
    "user_annotation": Kind.ANNOTATION,
    "hpu_op": Kind.RUNTIME,
    "kernel": Kind.KERNEL,
    "mtia_ccp_events": Kind.KERNEL,
    "collective_comm": Kind.COLLECTIVE,
    "python_function": Kind.PYTHON,
    "python": Kind.PYTHON,
    "python_gc": Kind.GC,
    # Arrows, counters, and the profiler's own doings.
    **dict.fromkeys(
        (
            *("ac2g", "async_gpu", "async_cpu_to_gpu", "fwdbwd", "forward_backward_trace", "external_correlation"),
            *("cpu_instant_event", "cuda_event", "mtia_counters", "mtia_insight", "xpu_scope_profiler"),
            *("trace", "overhead", "session"),
        ),
        Kind.IGNORED,
    ),
}
# Each vendor puts its own name before these, as in `xpu_runtime` and `mlu_memcpy`.
_KINDS_BY_ENDING = {
    ("runtime", "driver"): Kind.RUNTIME,
    ("memcpy", "memset"): Kind.COPY,
    ("_user_annotation", "_sync"): Kind.DEVICE_NOTE,
    ("_profiler_range",): Kind.IGNORED,
}


def kind_of_category(category: str | None) -> Kind:
    name = (category or "").lower()
    by_ending = next((kind for endings, kind in _KINDS_BY_ENDING.items() if name.endswith(endings)), Kind.UNKNOWN)
    return _KINDS.get(name, by_ending)


# Names that we write ourselves.
STEP_PREFIX = "ProfilerStep#"
TIMED_LOADER = "Profiler.timed"
MARKED_WAIT = "Work.wait"
GC_CATEGORY = "python_gc"
GENERATION_BEGINS = "generate: begins"
GENERATED_PREFIX = "generate: new tokens: "

# Steps and their phases.
LOADER_PREFIX = "enumerate(DataLoader)"
MODULE_PREFIX = "nn.Module: "
is_step_mark = re.compile(rf"{STEP_PREFIX}\d{{1,15}}").fullmatch
is_data_loader = re.compile(r"enumerate\(Data(Loader|Pipe)\)").match
is_loading_without_workers = re.compile(rf"{re.escape(LOADER_PREFIX)}#_SingleProcess").match
is_data_wait = re.compile(
    r"enumerate\(Data(Loader|Pipe)\)|Profiler\.timed$|(## )?(data(_?load(er|ing)?)?|load_batch|wait_for_batch)( ##)?$",
    re.IGNORECASE,
).match
is_forward_range = re.compile(r"(## )?forward( ##)?$|(Distributed|FullySharded)DataParallel\.forward", re.I).match
is_backward = re.compile(r"autograd::engine::evaluate_function|\w+Backward\d*$|(?i:(## )?backward( ##)?$)").match
is_autograd_node = re.compile(r"autograd::engine::evaluate_function").match
is_optimizer = re.compile(r"Optimizer\.|(## )?optimizer( ##)?$", re.IGNORECASE).match
is_clearing_gradients = re.compile(r"Optimizer\.zero_grad").match
is_gradient_accumulation = re.compile(r".*torch::autograd::AccumulateGrad").match
is_gradient_reduction = re.compile(r"FSDP::post_backward|FullyShardedDataParallel\._post_backward").match
is_sharding_range = re.compile(r"FSDP::(all_gather|post_backward)|FullyShardedDataParallel\._(pre|post)_").match
is_cast = re.compile(r"aten::_to_copy").match
optimizer_step = re.compile(r"Optimizer\.step#(\w+)\.step").match
is_module_call = re.compile(re.escape(MODULE_PREFIX)).match
_VLLM_STEP = re.compile(r"execute_(?:\d+_)?(?:context|new)_(\d{1,9})(?:\([^)]*\))?_(?:generation|cached)_(\d{1,9})")
_SGLANG_STEP = re.compile(r"step\[([A-Z_]+) bs=")
_SGLANG_MODES = {
    "EXTEND": "prefill",
    "SPLIT_PREFILL": "prefill",
    "MIXED": "mixed",
    "DECODE": "decode",
    "TARGET_VERIFY": "decode",
}
# Old traces call every host range an operator, and we publish the DataLoader's as one.
is_range = re.compile(r"enumerate\(DataLoader\)|Optimizer\.|nccl2?:|gloo:|DistributedDataParallel\.|## ").match
# MTIA lists these among its kernels, though they do no work.
is_device_note = re.compile(r"event_(wait|record)$").match

# Communication.
is_communication_kernel = re.compile(
    r"""(void\ )?(\w+::)?[nr]ccl | msccl | collective_comm:
    | [^<(]*?(\(anonymous\ namespace\)::)?\w*(
        multimem_\w*(all_?reduce|all_?gather|reduce_?scatter) | (one|two)_?shot_?all_?reduce | cross_device_reduce
        | allreduce_fusion | quickreduce | nvshmem | oneccl | mscclpp | hcom_ | hccl | userbuffers_
        | all_reduce_(one|two)_shot | moeA2A | hybrid_ep | (multimem_|symm_mem\w*)barrier | symmetric_memory::
        | deep_ep:: | internode(_ll)?::(notify_|cached_notify|dispatch|combine) | intranode::
    )""",
    re.IGNORECASE | re.VERBOSE,
).match
is_host_collective = re.compile(r"(gloo|mpi|ucc):").match
is_backend_range = re.compile(r"(nccl2?|nccl-lazy|ncclx|xccl|gloo|mpi|ucc):").match
is_collective_call = re.compile(r"_?c10d|record_param_comms").match
is_explicit_wait = re.compile(r"Work\.wait$|_c10d_functional::wait_tensor").match
is_point_to_point_call = re.compile(r"c10d::(send|recv_)$").match
is_data_parallel = re.compile(r"DistributedDataParallel\.|torch::distributed::reducer|torch\.distributed\.ddp").match
is_copy_out_of_bucket = re.compile(r".*reducer::copy_bucket_to_grad$").match
_COLLECTIVES = {
    "reduce_scatter": "reducescatter",
    "all_reduce": "allreduce|crossdevicereduce|quickreduce",
    "all_gather": "allgather",
    "all_to_all": "alltoall|dispatch|combine",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "exchange": "sendrecv|coalesced|batchopissue",
    "send": "^send",
    "recv": "^recv",
    "gather": "^gather",
    "scatter": "^scatter",
    "reduce": "^reduce",
}

# Operators.
ALLOCATION = "[memory]"
is_tensor_operator = re.compile(r"aten::").match
is_convolution = re.compile(r"aten::(cudnn_|miopen_)?convolution").match
# Operators with weights. A model's own work is told from the code around it by these.
is_layer = re.compile(
    r"aten::(linear|matmul|einsum|b?mm|addmm|baddbmm|_?conv(\dd|olution|_transpose\dd)|embedding(_bag)?|lstm|gru"
    r"|(layer|batch|group|rms)_norm|scaled_dot_product_attention|_native_multi_head_attention"
    r"|_transformer_encoder_layer_fwd)$|Torch-Compiled Region"
).match
is_indexing = re.compile(r"aten::(select|unbind|slice|index|narrow)$").match
is_tensor_from_python = re.compile(r"aten::lift_fresh").match
is_batch_maker = re.compile(r"aten::(rand\w*|index(_select)?|stack|cat|lift_fresh)$").match
is_scalar_read = re.compile(r"aten::(item|_local_scalar_dense|is_nonzero)$").match
is_fused_optimizer = re.compile(r"aten::_fused_(adamw?|sgd|adagrad)").match
is_foreach = re.compile(r"aten::_foreach_").match
is_copy_to_host = re.compile(r"DtoH").search
is_copy_to_device = re.compile(r"HtoD").search
is_pinned_copy = re.compile(r"Pinned").search
is_copy_operator = re.compile(
    r"aten::(copy_|clone|contiguous|to|_to_copy|reshape|cat|stack|index|index_select|gather)$"
).match
is_frame_compilation = re.compile(r"_compile\.(<locals>\.)?compile_inner( \(dynamo_timed\))?$").match
is_compiled_code = re.compile(
    r"Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph|triton_(poi|red|per)_"
).match
is_compiled_graph_call = re.compile(r"## Call CompiledFxGraph").match
compiled_region = re.compile(r"Torch-Compiled Region: (\d{1,9})/").match

# Calls into the device's runtime.
_RUNTIME = r"(cuda|hip|cu)"
is_synchronize_call = re.compile(
    rf"{_RUNTIME}(Stream|Device|Event|Ctx)Synchronize|synchronize|ur(EventWait|QueueFinish)$|ze\w+Synchronize"
).match
is_copy_call = re.compile(rf"{_RUNTIME}Memcpy").match
is_launch_call = re.compile(rf"{_RUNTIME}\w*Launch(Cooperative)?Kernel").match
begins_graph_capture = re.compile(rf"{_RUNTIME}StreamBeginCapture").match
ends_graph_capture = re.compile(rf"{_RUNTIME}StreamEndCapture").match
is_graph_launch = re.compile(rf"{_RUNTIME}GraphLaunch").match
is_allocator_call = re.compile(
    rf"{_RUNTIME}(Malloc|Free|Host(Alloc|Malloc|Free|Register|Unregister)|Mem(Alloc|Free|Create|Map|Unmap|Release|SetAccess))"
).match
is_startup_call = re.compile(
    rf"{_RUNTIME}(Init|ModuleLoad|LibraryLoad|StreamCreate|CtxCreate|DevicePrimaryCtxRetain|GraphInstantiate"
    r"|DeviceGetStreamPriorityRange|GetDeviceProperties|GetDeviceCount|SetDevice|Func[GS]etAttribute)"
).match

# Searches a raw export, which the job cannot afford to parse.
finds_operator_in_export = re.compile(rb'"cat": "(cpu_op|kernel|gpu_mem)').search
NO_OPERATOR = (
    "Torch records only the thread that calls step(). If the model runs on another thread or in another process, call "
    "step() there. Otherwise check that step() is called once in each iteration."
)
finds_work_in_export = re.compile(
    rb'"cat": "(cpu_op|kernel|gpu_mem)|"user_annotation",\s*"name": "(?!ProfilerStep#|enumerate\(|Profiler\.timed)'
).search


def serving_step_kind(name: str) -> str | None:
    """`prefill`, `decode` or `mixed`, for the range that vLLM or SGLang puts around each run of its model."""
    if found := _VLLM_STEP.match(name):
        prompts, continued = (int(count) > 0 for count in found.groups())
        return "mixed" if prompts and continued else "prefill" if prompts else "decode" if continued else None
    found = _SGLANG_STEP.match(name)
    return _SGLANG_MODES.get(found[1]) if found else None


def generated_tokens(name: str) -> int | None:
    """For our marks inside `generate()`: 0 where it begins, and then the tokens that each pass adds."""
    count = name.removeprefix(GENERATED_PREFIX)
    is_pass = count != name and count.isdecimal() and len(count) < 10
    return int(count) if is_pass else 0 if name == GENERATION_BEGINS else None


def as_communication_kernel(name: str) -> str:
    return name if is_communication_kernel(name) else f"collective_comm:{name}"


def is_range_of_a_wait(name: str) -> bool:
    """Torch or we put it around a wait, so it says what a thread does and not where."""
    return name.startswith((LOADER_PREFIX, TIMED_LOADER, MARKED_WAIT)) or is_communication(name)


def step_number(mark: str) -> int:
    return int(mark.removeprefix(STEP_PREFIX))


def is_compilation(name: str) -> bool:
    return name.endswith("(dynamo_timed)") or bool(is_frame_compilation(name))


def is_communication(name: str) -> bool:
    """Any part of a collective: the call, the backend's range or the kernel."""
    return bool(is_collective_call(name) or is_backend_range(name) or is_communication_kernel(name))


def is_dispatch_only(name: str) -> bool:
    """An operator that computes nothing itself."""
    return name.startswith("autograd::engine") or bool(is_collective_call(name))


def is_on_training_thread(name: str) -> bool:
    """Only the program's own threads have these events. A backend's helper threads never do."""
    return name.startswith((STEP_PREFIX, "c10d::", "Optimizer."))


def collective_in_name(name: str) -> str:
    """`all_reduce` from `gloo:all_reduce`, and `AllReduce` from `ncclDevKernel_AllReduce_Sum_f32`."""
    if is_backend_range(name) or name.startswith("collective_comm:"):
        return name.partition(":")[2]
    found = re.match(r"\w*?Kernel_([A-Za-z]+)", name) or re.search(r"(\w+)[<(]", name.replace("(anonymous", ""))
    return found[1] if found else name


@functools.lru_cache(maxsize=4096)
def collective_kind(name: str) -> str:
    """One spelling for each collective, whatever the backend calls it."""
    plain = name.lower().replace("_", "")
    return next((kind for kind, pattern in _COLLECTIVES.items() if re.search(pattern, plain)), plain)
