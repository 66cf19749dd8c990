"""
What a kernel or an operator does, and in which precision, as far as its name says.

What an event is. Other modules ask here or in work_kinds.py, and match no vendor's name or category to find out.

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


# In each table, the first pattern that is found in the name decides.
_KERNEL_KINDS = {
    "layout": r"nchwToNhwc|nhwcToNchw|^batched_transpose_|cudnn::\S*tensorTransformGeneric|^transpose_N[CH]",
    "other": r"reshape_and_cache|flashinfer::(?!.*(Prefill|Decode|MLA))|quantize_with",
    "attention": r"flash|fmha|attention|attn|sdpa",
    "dropout": r"dropout",
    "fused": r"^triton_(poi|red|per)_|multi_tensor_apply|fused",
    "convolution": r"conv(?!ert)|[dw]grad|fprop|winograd|[sh]\d*cudnn|^igemm_|miopenSp3",
    "matmul": r"gemm|gemv|matmul|^bmm_|^Cijk_|nvjet|cutlass::Kernel|^triton_tem_",
    "log_softmax": r"log_?softmax|softmax_warp_\w+<[^(]*, true, (true|false)>",
    "softmax": r"softmax",
    "normalisation": r"(layer|batch|group|rms)_?norm|\bbn_",
    "indexing": r"embedding|index|gather|scatter",
    "elementwise": r"elementwise|CatArrayBatchedCopy",
    "pooling": r"pool",
    "reduction": r"reduce",
}
# A kernel's name lists its narrowest type somewhere, and fp32 as the type in which it adds up.
_KERNEL_PRECISIONS = {
    "fp8": r"e4m3|e5m2|fp8|float8|_[FB]8\w{0,4}_B|nvjet_(sm\d+_)?[qr][qr]",
    "narrower": r"int8|int4|_i8|imma|i88\d\d|i168\d\d|fp4|e2m1|marlin",
    "16-bit": r"bf16|fp?16|half|bfloat16|h(884|1688|16816)|hgemm|hcudnn|_(HHS|HSS|BBS|BSS|HB)_|nvjet_(sm\d+_)?[th]s",
    "tf32": r"tf32|tensorop_s1688|_S_MX_",
    "fp32": r"sgemm|scudnn|_simt_|ffma|f32f32_f32f32|fmha_cutlass\w_f32|_SB?_(?:Bias_|MT|B_)|_fp32_|<float",
}
_FUSIBLE = (
    r"r?sub|add|mul|div|neg|pow|r?sqrt|exp|log|log1p|abs|sin|cos|tanh|sigmoid|erf|relu|gelu|silu|square|reciprocal"
    r"|clamp|where|masked_fill|lerp|addcmul|addcdiv"
)
# Only operators that do the work themselves: `aten::addmm`, and not the `aten::linear` around it.
_OPERATOR_KINDS = {
    "matmul": r"aten::(b?mm|addb?mm|baddbmm|_addmm_activation|addmv_?|dot|_int_mm|_(scaled_)?(grouped_)?mm(_v2)?)",
    "convolution": r"aten::convolution(_backward)?",
    "attention": r"aten::_scaled_dot_product_(?!attention_math)\w+|aten::_(flash|efficient)_attention_(for|back)ward"
    r"|flash_attn(_3)?::_?flash_attn_(varlen_)?(for|back)ward",
    "softmax": r"aten::_(safe_)?softmax(_backward_data)?",
    "log_softmax": r"aten::_log_softmax(_backward_data)?",
    "normalisation": r"aten::(native_(layer|batch|group)|(cudnn|miopen)_batch|_fused_rms)_norm(_backward)?",
    "pooling": r"aten::(max|avg)_pool\dd(_with_indices)?(_backward)?",
    "elementwise": rf"aten::(({_FUSIBLE}|clamp_min|hardtanh|leaky_relu|threshold)(_|_backward)?|fill_|zero_)",
    "reduction": r"aten::(sum|mean|amax|linalg_vector_norm)",
    "copy": r"aten::copy_",
}
# A GPU runs these on its tensor cores, where their types allow.
HEAVY_KINDS = ("matmul", "convolution", "attention")

is_fusible_operator = re.compile(rf"aten::({_FUSIBLE})_?$").match
is_batched_product = re.compile(r"aten::(bmm|baddbmm)$").match
is_math_attention = re.compile(r"aten::_scaled_dot_product_attention_math").match
is_random_mask = re.compile(r"aten::bernoulli_?$").match
is_max_pool = re.compile(r"aten::max_pool2d(_with_indices)?$").match
is_batch_norm = re.compile(r"aten::native_batch_norm").match
is_gather = re.compile(r"aten::(index|index_select|gather|take_along_dim|repeat_interleave)$").match
# No backward formula calls these, so in a backward pass they are the forward pass again.
is_forward_only = re.compile(
    r"aten::(linear|conv\dd|conv_transpose\dd|(layer|batch|group|rms)_norm|scaled_dot_product_attention|einsum"
    r"|softmax|dropout|relu_?|gelu|silu)$"
).match
is_reentrant_checkpoint = re.compile(r"CheckpointFunction$").match
is_moving_kernel = re.compile(r"direct_copy_kernel|CatArrayBatchedCopy|gather|index_?(elementwise|Select)").search
is_misaligned_kernel = re.compile(r"_align[12](?!\d)").search
# Such a kernel says nothing of its inputs' type.
_is_generic_kernel = re.compile(r"^triton_|splitKreduce").search


@functools.lru_cache(maxsize=4096)
def kernel_kind(name: str) -> str:
    return _first_found(_KERNEL_KINDS, name) or "other"


@functools.lru_cache(maxsize=4096)
def kernel_precision(name: str) -> str:
    """`fp32`, `tf32`, `16-bit`, `fp8` or `narrower`. Empty where the name does not say."""
    return "" if _is_generic_kernel(name) else _first_found(_KERNEL_PRECISIONS, name)


@functools.lru_cache(maxsize=4096)
def operator_kind(name: str) -> str:
    return next((kind for kind, pattern in _OPERATOR_KINDS.items() if re.fullmatch(pattern, name)), "other")


def _first_found(patterns: dict[str, str], name: str) -> str:
    return next((key for key, pattern in patterns.items() if re.search(pattern, name, re.IGNORECASE)), "")


def only_wraps_a_product(name: str) -> bool:
    """Time of its own is time in which its thread had no core or no GIL. The operator inside it does the work."""
    return bool(re.fullmatch(r"aten::(linear|matmul|conv\dd)", name))
