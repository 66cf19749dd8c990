"""Say what an event of a trace is, and what a kernel or an operator does, as far as its category and its name tell.

All knowledge of the names that torch and the vendors give to events belongs here. Other modules ask this one, and do
not match such names themselves. Most tests are the `match` or `search` method of a compiled pattern: they take a name,
and their result is true or false. That is faster than a function around the pattern.

The job imports this module too, so it uses the standard library alone.
"""

import functools
import re
from collections.abc import Callable
from enum import IntEnum
from typing import Literal, TypeVar

NameTest = Callable[[str], object]
"""A test of an event's name. Only the truth of its result counts."""
ServingStepKind = Literal["prefill", "decode", "mixed"]
WorkKind = Literal[
    "matmul",
    "convolution",
    "attention",
    "softmax",
    "log_softmax",
    "normalisation",
    "pooling",
    "elementwise",
    "reduction",
    "indexing",
    "dropout",
    "layout",
    "copy",
    "fused",
    "other",
]
"""What a kernel or an operator does."""
KernelPrecision = Literal["fp32", "tf32", "16-bit", "fp8", "narrower"]

_Key = TypeVar("_Key")


class Kind(IntEnum):
    """What an event is. `EventTable.kind` holds these values."""

    IGNORED = 0
    OPERATOR = 1
    ANNOTATION = 2
    """A named range on the host, such as one from `record_function`."""
    STEP = 3
    RUNTIME = 4
    """A call into the GPU's runtime or driver, such as a launch."""
    KERNEL = 5
    COPY = 6
    PYTHON = 7
    GC = 8
    DEVICE_NOTE = 9
    """An event on a GPU that does no work, such as a range or a wait."""
    COLLECTIVE = 10
    """This never reaches a table, since the reader makes it a kernel."""
    UNKNOWN = 11
    """This never reaches a table, since the reader leaves it out with a warning."""


_CACHED_NAMES = 4096
"""The functions that try many patterns remember their answers for this many names."""
_MAX_TOKEN_DIGITS = 9
"""A mark with a longer count of tokens is not one of ours."""

# The categories of events.

_KIND_OF_CATEGORY = {
    "": Kind.OPERATOR,
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "node": Kind.OPERATOR,  # ONNX Runtime's own traces have this category.
    "user_annotation": Kind.ANNOTATION,
    "hpu_op": Kind.RUNTIME,
    "kernel": Kind.KERNEL,
    "mtia_ccp_events": Kind.KERNEL,
    "collective_comm": Kind.COLLECTIVE,
    "python_function": Kind.PYTHON,
    "python": Kind.PYTHON,
    "python_gc": Kind.GC,
    # The rest are arrows, counters, and the profiler's own work.
    "ac2g": Kind.IGNORED,
    "async_gpu": Kind.IGNORED,
    "async_cpu_to_gpu": Kind.IGNORED,
    "fwdbwd": Kind.IGNORED,
    "forward_backward_trace": Kind.IGNORED,
    "external_correlation": Kind.IGNORED,
    "cpu_instant_event": Kind.IGNORED,
    "cuda_event": Kind.IGNORED,
    "mtia_counters": Kind.IGNORED,
    "mtia_insight": Kind.IGNORED,
    "xpu_scope_profiler": Kind.IGNORED,
    "trace": Kind.IGNORED,
    "overhead": Kind.IGNORED,
    "session": Kind.IGNORED,
}
# Each vendor puts its own name before these, as in `xpu_runtime` and `mlu_memcpy`.
_KIND_OF_CATEGORY_ENDING = {
    ("runtime", "driver"): Kind.RUNTIME,
    ("memcpy", "memset"): Kind.COPY,
    ("_user_annotation", "_sync"): Kind.DEVICE_NOTE,
    ("_profiler_range",): Kind.IGNORED,
}

# Names that we write ourselves.

STEP_PREFIX = "ProfilerStep#"
TIMED_LOADER = "Profiler.timed"
MARKED_WAIT = "Work.wait"
GC_CATEGORY = "python_gc"
GENERATION_BEGINS = "generate: begins"
GENERATED_PREFIX = "generate: new tokens: "
_COLLECTIVE_KERNEL_PREFIX = "collective_comm:"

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
# Its match has the name of the optimizer's class as group 1.
optimizer_step = re.compile(r"Optimizer\.step#(\w+)\.step").match
is_module_call = re.compile(re.escape(MODULE_PREFIX)).match
# Its groups count the requests in prefill, and those in decoding.
_VLLM_STEP = re.compile(r"execute_(?:\d+_)?(?:context|new)_(\d{1,9})(?:\([^)]*\))?_(?:generation|cached)_(\d{1,9})")
_SGLANG_STEP = re.compile(r"step\[([A-Z_]+) bs=")
_KIND_OF_SGLANG_MODE: dict[str, ServingStepKind] = {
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
# The patterns are searched in a name in lower case and without underscores. The first that is found decides.
_COLLECTIVE_PATTERNS = {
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
# These are the operators with weights. They tell a model's own work from the code around it.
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
# Its match has the number of the compiled frame as group 1.
compiled_region = re.compile(r"Torch-Compiled Region: (\d{1,9})/").match

# Calls into the GPU's runtime.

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

# Searches in the bytes of a raw export, which the job cannot afford to parse.

finds_operator_in_export = re.compile(rb'"cat": "(cpu_op|kernel|gpu_mem)').search
# Any range counts as work too, unless it is a step mark or a wait for data.
finds_work_in_export = re.compile(
    rb'"cat": "(cpu_op|kernel|gpu_mem)|"user_annotation",\s*"name": "(?!ProfilerStep#|enumerate\(|Profiler\.timed)'
).search
NO_OPERATOR_ADVICE = (
    "Torch records only the thread that calls step(). If the model runs on another thread or in another process, call "
    "step() there. Otherwise check that step() is called once in each iteration."
)
"""The advice for a capture that holds no operator."""

# What kernels and operators do.

# In each table, the first pattern that is found in the name decides.
_KERNEL_PATTERNS: dict[WorkKind, str] = {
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
_PRECISION_PATTERNS: dict[KernelPrecision, str] = {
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
# This lists only operators that do the work themselves: `aten::addmm`, and not the `aten::linear` around it.
_OPERATOR_PATTERNS: dict[WorkKind, str] = {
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
TENSOR_CORE_KINDS: tuple[WorkKind, ...] = ("matmul", "convolution", "attention")

is_fusible_operator = re.compile(rf"aten::({_FUSIBLE})_?$").match
is_batched_matmul = re.compile(r"aten::(bmm|baddbmm)$").match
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
is_data_movement_kernel = re.compile(
    r"direct_copy_kernel|CatArrayBatchedCopy|gather|index_?(elementwise|Select)"
).search
is_misaligned_kernel = re.compile(r"_align[12](?!\d)").search
# Such a kernel says nothing of its inputs' type.
_is_generic_kernel = re.compile(r"^triton_|splitKreduce").search


def kind_of_category(category: str | None) -> Kind:
    """Return the kind of the events that have this `cat`."""
    lower_case = (category or "").lower()
    if lower_case in _KIND_OF_CATEGORY:
        return _KIND_OF_CATEGORY[lower_case]
    for endings, kind in _KIND_OF_CATEGORY_ENDING.items():
        if lower_case.endswith(endings):
            return kind
    return Kind.UNKNOWN


def step_number(mark: str) -> int:
    """Return 7 for `ProfilerStep#7`."""
    return int(mark.removeprefix(STEP_PREFIX))


def serving_step_kind(name: str) -> ServingStepKind | None:
    """Return the kind of step, if this is the range that vLLM or SGLang puts around each run of its model."""
    if vllm_step := _VLLM_STEP.match(name):
        has_prefill = int(vllm_step[1]) > 0
        has_decoding = int(vllm_step[2]) > 0
        if has_prefill and has_decoding:
            return "mixed"
        if has_prefill:
            return "prefill"
        if has_decoding:
            return "decode"
        return None
    if sglang_step := _SGLANG_STEP.match(name):
        return _KIND_OF_SGLANG_MODE.get(sglang_step[1])
    return None


def generated_tokens(name: str) -> int | None:
    """Return the tokens that one of our marks inside `generate()` stands for, or None for any other name.

    The mark at which generation begins has 0. Each later mark has the tokens that its pass added.
    """
    if name == GENERATION_BEGINS:
        return 0
    if not name.startswith(GENERATED_PREFIX):
        return None
    count = name.removeprefix(GENERATED_PREFIX)
    if count.isdecimal() and len(count) <= _MAX_TOKEN_DIGITS:
        return int(count)
    return None


def is_wait_range(name: str) -> bool:
    """Return whether torch or we put this range around a wait. It then says what a thread does, and not where."""
    return name.startswith((LOADER_PREFIX, TIMED_LOADER, MARKED_WAIT)) or is_communication(name)


def is_compilation(name: str) -> bool:
    """Return whether this is a range in which torch.compile is at work."""
    return name.endswith("(dynamo_timed)") or bool(is_frame_compilation(name))


def is_dispatch_only(name: str) -> bool:
    """Return whether this is an operator that computes nothing itself."""
    return name.startswith("autograd::engine") or bool(is_collective_call(name))


def is_on_training_thread(name: str) -> bool:
    """Return whether only the program's own threads have this event, and a backend's helper threads never do."""
    return name.startswith((STEP_PREFIX, "c10d::", "Optimizer."))


def is_matmul_or_conv_wrapper(name: str) -> bool:
    """Return whether this operator leaves all of its work to a matmul or a convolution inside it.

    Time of its own is then time in which its thread had no core or no GIL.
    """
    return bool(re.fullmatch(r"aten::(linear|matmul|conv\dd)", name))


def is_communication(name: str) -> bool:
    """Return whether this is any part of a collective: the call, the backend's range or the kernel."""
    return bool(is_collective_call(name) or is_backend_range(name) or is_communication_kernel(name))


def as_communication_kernel(name: str) -> str:
    """Return the name, with a prefix if `is_communication_kernel` would not recognise it otherwise."""
    if is_communication_kernel(name):
        return name
    return _COLLECTIVE_KERNEL_PREFIX + name


def collective_in_name(name: str) -> str:
    """Return `all_reduce` for `gloo:all_reduce`, and `AllReduce` for `ncclDevKernel_AllReduce_Sum_f32`."""
    if is_backend_range(name) or name.startswith(_COLLECTIVE_KERNEL_PREFIX):
        return name.partition(":")[2]
    if nccl_kernel := re.match(r"\w*?Kernel_([A-Za-z]+)", name):
        return nccl_kernel[1]
    # Any other kernel is known by the name of its C++ function, which comes before the first bracket.
    if function := re.search(r"(\w+)[<(]", name.replace("(anonymous", "")):
        return function[1]
    return name


@functools.lru_cache(maxsize=_CACHED_NAMES)
def collective_kind(name: str) -> str:
    """Return one spelling for each collective, such as `all_reduce`, whatever the backend calls it.

    A collective that is not known keeps its own name, in lower case and without underscores.
    """
    plain_name = name.lower().replace("_", "")
    for kind, pattern in _COLLECTIVE_PATTERNS.items():
        if re.search(pattern, plain_name):
            return kind
    return plain_name


@functools.lru_cache(maxsize=_CACHED_NAMES)
def operator_kind(name: str) -> WorkKind:
    """Return what an operator does, or `other` if it is not known or leaves the work to the operators inside it."""
    for kind, pattern in _OPERATOR_PATTERNS.items():
        if re.fullmatch(pattern, name):
            return kind
    return "other"


@functools.lru_cache(maxsize=_CACHED_NAMES)
def kernel_kind(name: str) -> WorkKind:
    """Return what a kernel does, as far as its name says."""
    return _first_key_found(_KERNEL_PATTERNS, name) or "other"


@functools.lru_cache(maxsize=_CACHED_NAMES)
def kernel_precision(name: str) -> KernelPrecision | Literal[""]:
    """Return the precision in which a kernel computes, or an empty string where its name does not say."""
    if _is_generic_kernel(name):
        return ""
    return _first_key_found(_PRECISION_PATTERNS, name) or ""


def _first_key_found(patterns: dict[_Key, str], name: str) -> _Key | None:
    for key, pattern in patterns.items():
        if re.search(pattern, name, re.IGNORECASE):
            return key
    return None
